//! What the suite knows of particular brokers: what onceq stands in for, how to put a proxy before them,
//! and how to reach them behind onceq's back. It knows none of this of another author's backend.

pub(crate) mod kafka;
pub(crate) mod rabbit;
pub(crate) mod sqs;

use anyhow::Result;
use onceq::backend::ServerUrl;
use url::Url;

use crate::faults::{Cable, Proxy, Replies};
use crate::scenario::not_run;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    Rabbit,
    Kafka,
    Sqs,
    Other,
}

/// Something that a backend supplies, whether or not its broker does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Feature {
    Counting,
    SingleAcks,
    Delay,
    Order,
}

impl Dialect {
    pub(crate) fn of(url: &str) -> Self {
        match url.split(':').next().unwrap_or_default().to_ascii_lowercase().as_str() {
            "amqp" | "amqps" => Self::Rabbit,
            "kafka" | "kafkas" => Self::Kafka,
            "sqs" => Self::Sqs,
            _ => Self::Other,
        }
    }

    /// What the backend does in place of the broker, if the broker lacks the feature. No run can tell
    /// that from above the backend.
    pub(crate) fn stand_in(self, feature: Feature) -> Option<&'static str> {
        Some(match (self, feature) {
            (Self::Kafka, Feature::Counting) => {
                "Kafka has no flag and no count; onceq keeps both in the group's commit metadata"
            }
            (Self::Kafka, Feature::SingleAcks) => {
                "Kafka commits one offset per partition; onceq keeps single acks in the commit metadata"
            }
            (Self::Kafka, Feature::Delay) => "Kafka has no delay; onceq reads a ladder of topics late",
            (Self::Rabbit, Feature::Delay) => "onceq builds the delay from a ladder of queues with a TTL",
            (Self::Rabbit, Feature::Order) => {
                "RabbitMQ orders a queue, not a key; onceq hashes keys over single-active-consumer queues"
            }
            _ => return None,
        })
    }

    /// The URL on which the broker soon notices a frozen worker. RabbitMQ's lease is its heartbeat.
    pub(crate) fn watchful(self, url: &str) -> String {
        if self == Self::Rabbit { with_option(url, "heartbeat=2") } else { url.to_owned() }
    }

    /// A proxy before the server at `url`, and the URL that leads through it.
    pub(crate) async fn reroute(self, url: &str, cable: &Cable) -> Result<(Proxy, String)> {
        let mut parsed: ServerUrl = url.parse()?;
        let endpoint: Option<String> = if self == Self::Sqs { parsed.take("endpoint")? } else { None };
        let mut address = Url::parse(endpoint.as_deref().unwrap_or(url)).ok();
        let server = address.as_ref().and_then(|address| {
            let usual = match address.scheme() {
                "amqps" | "kafkas" | "https" | "sqs" => return None,
                "amqp" => Some(5672),
                "kafka" => Some(9092),
                "postgres" | "postgresql" => Some(5432),
                _ => address.port_or_known_default(),
            };
            Some((address.host_str()?.trim_matches(['[', ']']).to_owned(), address.port().or(usual)?))
        });
        let (Some(address), Some(server), 1) = (&mut address, server, parsed.hosts.len().max(1)) else {
            return not_run("a proxy can stand only before one server with no TLS");
        };
        let replies = match self {
            Self::Kafka => Replies::Readdressed(kafka::advertised_host(url, server.1).await?),
            _ => Replies::Untouched,
        };
        let proxy = Proxy::start(server, replies, cable.clone()).await?;
        address.set_host(Some("127.0.0.1"))?;
        address.set_port(Some(proxy.port)).expect("a URL with a host takes a port");
        let rerouted = match endpoint {
            Some(_) => with_option(url, &format!("endpoint={address}")),
            None => address.to_string(),
        };
        Ok((proxy, rerouted))
    }
}

/// The last value of an option is the one that counts.
pub(crate) fn with_option(url: &str, option: &str) -> String {
    format!("{url}{}{option}", if url.contains('?') { '&' } else { '?' })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Kept;

    async fn rerouted(url: &str) -> Result<String> {
        let (proxy, rerouted) = Dialect::of(url).reroute(url, &Cable::default()).await?;
        Ok(rerouted.replace(&proxy.port.to_string(), "PROXY"))
    }

    #[tokio::test]
    async fn only_the_address_changes() {
        let amqp = rerouted("amqp://u:p@localhost/%2f?profile=classic").await.unwrap();
        assert_eq!(amqp, "amqp://u:p@127.0.0.1:PROXY/%2f?profile=classic");
        let sqs = rerouted("sqs://here?endpoint=http://localhost:1").await.unwrap();
        assert!(sqs.ends_with("&endpoint=http://127.0.0.1:PROXY/"), "{sqs}");
    }

    #[tokio::test]
    async fn tls_and_clusters_are_not_run() {
        for url in
            ["amqps://localhost", "amqp://localhost:1,localhost:2", "kafkas://localhost:1", "sqs://here"]
        {
            let verdict = rerouted(url).await.unwrap_err().downcast::<Kept>().unwrap().verdict;
            assert_eq!(verdict, crate::Verdict::NotRun, "{url}");
        }
    }
}
