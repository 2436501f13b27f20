//! The four servers that can be launched, and how to tell that one answers.

use std::time::Duration;

use onceq::backend::redact;
use onceq::{Error, ErrorKind};
use sqlx::{Connection, PgConnection};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Server {
    Rabbit,
    Kafka,
    Sqs,
    Postgres,
}

impl Server {
    /// The server that a URL's scheme names.
    pub(super) fn of(url: &str) -> Option<Self> {
        match url.split_once("://")?.0.to_ascii_lowercase().as_str() {
            "amqp" | "amqps" => Some(Self::Rabbit),
            "kafka" | "kafkas" => Some(Self::Kafka),
            "sqs" => Some(Self::Sqs),
            "postgres" | "postgresql" => Some(Self::Postgres),
            _ => None,
        }
    }

    /// Its name in `scripts/brokers`.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Rabbit => "rabbit",
            Self::Kafka => "kafka",
            Self::Sqs => "sqs",
            Self::Postgres => "postgres",
        }
    }

    pub(super) fn product(self) -> &'static str {
        match self {
            Self::Rabbit => "RabbitMQ",
            Self::Kafka => "Kafka",
            Self::Sqs => "SQS",
            Self::Postgres => "PostgreSQL",
        }
    }

    /// `ONCEQ_KAFKA_URL`, for `URL`.
    pub(super) fn variable(self, suffix: &str) -> String {
        format!("ONCEQ_{}_{suffix}", self.name().to_uppercase())
    }

    pub(super) fn setting(self, suffix: &str) -> Option<String> {
        setting(&self.variable(suffix))
    }

    /// Whether what it holds outlives a kill. ElasticMQ keeps everything in memory.
    pub(super) fn is_durable(self) -> bool {
        self != Self::Sqs
    }

    /// Its URL on this machine. Only RabbitMQ has a second port, for the Management API.
    pub(super) fn loopback_url(self, login: &str, [port, management]: [u16; 2]) -> String {
        match self {
            Self::Rabbit => {
                format!("amqp://{login}@127.0.0.1:{port}/%2f?management=http://127.0.0.1:{management}")
            }
            Self::Kafka => format!("kafka://127.0.0.1:{port}"),
            Self::Sqs => format!("sqs://us-east-1?endpoint=http://127.0.0.1:{port}"),
            Self::Postgres => format!("postgres://{login}@127.0.0.1:{port}/onceq"),
        }
    }
}

/// An environment variable. An empty one counts as unset.
pub(super) fn setting(variable: &str) -> Option<String> {
    std::env::var(variable).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Logs in and leaves again. It creates nothing.
pub(super) async fn answers(url: &str) -> onceq::Result<()> {
    let unavailable =
        |why: String| Error::new(ErrorKind::Unavailable, format!("cannot connect to {}: {why}", redact(url)));
    let visit = async {
        if Server::of(url) == Some(Server::Postgres) {
            // `schema` is onceq's own option, and sqlx passes over it.
            let visit = async { PgConnection::connect(url).await?.close().await };
            return visit.await.map_err(|error| unavailable(error.to_string()));
        }
        onceq::connect(url).await?.close().await;
        Ok(())
    };
    let silence = |_| unavailable(format!("no answer in {} s", PATIENCE.as_secs()));
    tokio::time::timeout(PATIENCE, visit).await.map_err(silence)?
}
