//! A broker as the user asks for it, by name or by URL, and the target that it becomes.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use onceq::backend::{ServerUrl, redact};
use url::{Host, Url};

use super::server::{Server, setting};
use crate::{Launcher, Target};

const NAMES: [(&str, Option<Server>); 5] = [
    ("memory", None),
    ("rabbit", Some(Server::Rabbit)),
    ("rabbit-classic", Some(Server::Rabbit)),
    ("kafka", Some(Server::Kafka)),
    ("sqs", Some(Server::Sqs)),
];

/// A broker to examine, parsed from a URL or from one of the names `memory`, `rabbit`, `rabbit-classic`,
/// `kafka` and `sqs`.
#[derive(Clone, PartialEq, Eq)]
pub struct Broker {
    name: String,
    place: Place,
}

#[derive(Clone, PartialEq, Eq)]
enum Place {
    Process,
    Search(Server),
    Url(String),
}

impl Broker {
    fn named((name, server): (&str, Option<Server>)) -> Self {
        Self { name: name.into(), place: server.map_or(Place::Process, Place::Search) }
    }

    /// All brokers if none is asked for. Repeats are dropped, and a second URL of one kind is numbered.
    pub(super) fn line_up(asked: Vec<Self>) -> Vec<Self> {
        if asked.is_empty() {
            return NAMES.map(Self::named).into();
        }
        let mut brokers: Vec<Self> = Vec::new();
        for broker in asked {
            if !brokers.contains(&broker) {
                brokers.push(broker);
            }
        }
        let named = brokers.iter().filter(|broker| broker.url().is_none());
        let mut seen: BTreeMap<_, _> = named.map(|broker| (broker.name.clone(), 1)).collect();
        for broker in brokers.iter_mut().filter(|broker| broker.url().is_some()) {
            let number = *seen.entry(broker.name.clone()).and_modify(|number| *number += 1).or_insert(1);
            if number > 1 {
                broker.name = format!("{}-{number}", broker.name);
            }
        }
        brokers
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The server to look for, if it was asked for by name.
    pub(super) fn server(&self) -> Option<Server> {
        if let Place::Search(server) = self.place { Some(server) } else { None }
    }

    pub(super) fn url(&self) -> Option<&str> {
        if let Place::Url(url) = &self.place { Some(url) } else { None }
    }

    /// This broker on that server.
    pub(super) fn on(&self, mut target: Target) -> Target {
        if self.server() == Some(Server::Rabbit) {
            let profile = (self.name == "rabbit-classic").then_some("classic");
            target.url = with_option(&target.url, "profile", profile);
        }
        Target { name: self.name.clone(), ..target }
    }
}

impl FromStr for Broker {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Some(&known) = NAMES.iter().find(|(name, _)| *name == text) {
            return Ok(Self::named(known));
        }
        let names = NAMES.map(|(name, _)| name).join(", ");
        let unknown = || {
            format!(
                "{:?} is no broker: name {names}, or give an amqp://, kafka:// or sqs:// URL",
                redact(text)
            )
        };
        if !text.contains("://") {
            return Err(unknown());
        }
        let mut url: ServerUrl = text.parse().map_err(|error: onceq::Error| error.to_string())?;
        let classic = url.take_rest().get("profile").is_some_and(|profile| profile == "classic");
        let name = match Server::of(text) {
            Some(Server::Rabbit) if classic => "rabbit-classic",
            None if url.scheme == "memory" => "memory",
            Some(Server::Postgres) | None => return Err(unknown()),
            Some(server) => server.name(),
        };
        Ok(Self { name: name.into(), place: Place::Url(text.into()) })
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url().map_or_else(|| self.name.clone(), redact))
    }
}

/// The server at `url`, with no name yet and no control. The suite chooses namespaces of its own.
pub(super) fn target_at(url: &str) -> Target {
    let mut target = Target::at("", with_option(url, "namespace", None));
    let Ok(mut parsed) = url.parse::<ServerUrl>() else { return target };
    if parsed.scheme == "memory" {
        target.launcher = Launcher::InProcess;
    }
    if parsed.scheme != "sqs" {
        return target;
    }
    let endpoint = parsed.take_rest().remove("endpoint");
    let endpoint =
        endpoint.or_else(|| setting("AWS_ENDPOINT_URL_SQS")).or_else(|| setting("AWS_ENDPOINT_URL"));
    let Some(endpoint) = endpoint.and_then(|endpoint| Url::parse(&endpoint).ok()) else { return target };
    let domain = endpoint.domain().unwrap_or_default();
    target.emulator =
        ![".amazonaws.com", ".amazonaws.com.cn", ".api.aws"].iter().any(|aws| domain.ends_with(aws));
    if is_loopback(&endpoint) {
        // With no credentials or no region, the SDK would look in the user's files and ask the network.
        let rest = target.url.split_once("://").unwrap_or_default().1;
        let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let region = authority.rsplit('@').next().filter(|region| !region.is_empty()).unwrap_or("us-east-1");
        target.url = format!("sqs://dummy:dummy@{region}{rest}");
    }
    target
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Sets or removes an option, and leaves the rest as it was written.
fn with_option(url: &str, name: &str, value: Option<&str>) -> String {
    let (place, query) = url.split_once('?').unwrap_or((url, ""));
    let others =
        query.split('&').filter(|option| !option.is_empty() && option.split('=').next() != Some(name));
    let options: Vec<_> =
        others.map(Into::into).chain(value.map(|value| format!("{name}={value}"))).collect();
    if options.is_empty() { place.into() } else { format!("{place}?{}", options.join("&")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(asked: &[&str]) -> Vec<String> {
        let asked = asked.iter().map(|text| text.parse().unwrap()).collect();
        Broker::line_up(asked).into_iter().map(|broker| broker.name).collect()
    }

    #[test]
    fn every_column_has_a_name_of_its_own() {
        assert_eq!(names(&[]), ["memory", "rabbit", "rabbit-classic", "kafka", "sqs"]);
        assert_eq!(names(&["amqps://a", "amqp://a?profile=classic"]), ["rabbit", "rabbit-classic"]);
        assert_eq!(names(&["kafka://a", "kafka", "kafka", "kafka://b"]), ["kafka-2", "kafka", "kafka-3"]);
    }

    #[test]
    fn an_unknown_broker_is_refused_without_its_password() {
        for text in ["nats://me:hunter2@a", "postgres://me:hunter2@a", "me:hunter2@a", "rabbitmq", ""] {
            let error = text.parse::<Broker>().unwrap_err();
            assert!(error.contains("rabbit-classic") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn the_name_decides_the_profile_and_the_suite_the_namespace() {
        let url = |name: &str, url| name.parse::<Broker>().unwrap().on(target_at(url)).url;
        assert_eq!(url("rabbit", "amqp://a?profile=classic&namespace=live"), "amqp://a");
        assert_eq!(url("rabbit-classic", "amqp://a?heartbeat=5"), "amqp://a?heartbeat=5&profile=classic");
    }

    #[test]
    fn sqs_on_loopback_gets_dummy_credentials_and_a_region() {
        for (written, used) in [
            ("sqs://?endpoint=http://127.0.0.1:1", "sqs://dummy:dummy@us-east-1?endpoint=http://127.0.0.1:1"),
            (
                "sqs://k:s@eu-west-1?endpoint=http://[::1]",
                "sqs://dummy:dummy@eu-west-1?endpoint=http://[::1]",
            ),
            (
                "sqs://eu-west-1?endpoint=http://localhost",
                "sqs://dummy:dummy@eu-west-1?endpoint=http://localhost",
            ),
        ] {
            let target = target_at(written);
            assert_eq!((target.url.as_str(), target.emulator), (used, true));
        }
    }

    #[test]
    fn only_amazons_endpoints_are_not_emulators() {
        for (host, emulator) in [("sqs.eu-west-1.amazonaws.com", false), ("elasticmq.example", true)] {
            let url = format!("sqs://eu-west-1?endpoint=https://{host}");
            let target = target_at(&url);
            assert_eq!((target.url, target.emulator), (url, emulator));
        }
    }
}
