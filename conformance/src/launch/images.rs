//! Each server's container: the pinned image, and its settings as that image's documentation gives them.

use testcontainers::core::{ImageReference, WaitFor};
use testcontainers::{ContainerRequest, GenericImage, ImageExt};

use super::server::Server;

/// One node, with the settings that `scripts/servers/kafka.sh` explains.
const KAFKA: &[(&str, &str)] = &[
    ("CLUSTER_ID", "onceq-test-cluster-tcA"),
    ("KAFKA_NODE_ID", "1"),
    ("KAFKA_PROCESS_ROLES", "broker,controller"),
    ("KAFKA_LOG_DIRS", "/tmp/kraft-combined-logs"),
    ("KAFKA_LISTENERS", "HOST://:9092,PEERS://localhost:19092,CONTROLLER://localhost:29093"),
    ("KAFKA_LISTENER_SECURITY_PROTOCOL_MAP", "HOST:PLAINTEXT,PEERS:PLAINTEXT,CONTROLLER:PLAINTEXT"),
    ("KAFKA_INTER_BROKER_LISTENER_NAME", "PEERS"),
    ("KAFKA_CONTROLLER_LISTENER_NAMES", "CONTROLLER"),
    ("KAFKA_CONTROLLER_QUORUM_VOTERS", "1@localhost:29093"),
    ("KAFKA_AUTO_CREATE_TOPICS_ENABLE", "false"),
    ("KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS", "0"),
    ("KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS", "1000"),
    ("KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS", "1"),
    ("KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR", "1"),
    ("KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "1"),
    ("KAFKA_TRANSACTION_STATE_LOG_MIN_ISR", "1"),
    ("KAFKA_BROKER_SESSION_TIMEOUT_MS", "4000"),
    ("KAFKA_BROKER_HEARTBEAT_INTERVAL_MS", "500"),
];

/// The default leaves a 20 s long poll only one second to spare.
const ELASTICMQ: &str = "include classpath(\"application.conf\")
rest-sqs.sqs-limits = strict
pekko.http.server.request-timeout = 30 s
";

impl Server {
    /// The versions are those of `scripts/brokers`.
    pub(super) fn image(self) -> String {
        self.setting("IMAGE").unwrap_or_else(|| self.pinned_image().into())
    }

    fn pinned_image(self) -> &'static str {
        match self {
            Self::Rabbit => "rabbitmq:4.2.5-management",
            Self::Kafka => "apache/kafka:4.4.0",
            Self::Sqs => "softwaremill/elasticmq-native:1.7.1",
            Self::Postgres => "postgres:18.6",
        }
    }

    /// The ports within the container, in the order that [`Server::loopback_url`] takes them.
    pub(super) fn container_ports(self) -> &'static [u16] {
        match self {
            Self::Rabbit => &[5672, 15672],
            Self::Kafka => &[9092],
            Self::Sqs => &[9324],
            Self::Postgres => &[5432],
        }
    }

    /// A container for the user `onceq`, whose clients come to `port` on this machine.
    pub(super) fn container(
        self,
        password: &str,
        port: u16,
    ) -> anyhow::Result<ContainerRequest<GenericImage>> {
        let image = GenericImage::from(self.image().parse::<ImageReference>()?);
        Ok(match self {
            Self::Rabbit => image
                .with_wait_for(WaitFor::message_on_stdout("Server startup complete"))
                .with_env_var("RABBITMQ_DEFAULT_USER", "onceq")
                .with_env_var("RABBITMQ_DEFAULT_PASS", password),
            Self::Kafka => {
                let advertised = format!("HOST://127.0.0.1:{port},PEERS://localhost:19092");
                let request = image
                    .with_wait_for(WaitFor::message_on_stdout("Kafka Server started"))
                    .with_env_var("KAFKA_ADVERTISED_LISTENERS", advertised);
                KAFKA.iter().fold(request, |request, &(name, value)| request.with_env_var(name, value))
            }
            Self::Sqs => image
                .with_wait_for(WaitFor::message_on_stdout("Started SQS rest server"))
                .with_copy_to("/opt/elasticmq.conf", ELASTICMQ.as_bytes().to_vec()),
            // The server that the image runs while it sets up prints the same line, but on stdout.
            Self::Postgres => image
                .with_wait_for(WaitFor::message_on_stderr("database system is ready to accept connections"))
                .with_env_var("POSTGRES_USER", "onceq")
                .with_env_var("POSTGRES_PASSWORD", password)
                .with_cmd(["-c", "fsync=on", "-c", "max_connections=400"]),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_have_the_versions_that_the_script_installs() {
        for server in [Server::Rabbit, Server::Kafka, Server::Sqs, Server::Postgres] {
            let path = format!("{}/../scripts/servers/{}.sh", env!("CARGO_MANIFEST_DIR"), server.name());
            let version = server.pinned_image().split_once(':').unwrap().1.trim_end_matches("-management");
            let pin = format!("\n{}_pin={version}\n", server.name());
            assert!(std::fs::read_to_string(&path).unwrap().contains(&pin), "{path} lacks {pin:?}");
        }
    }
}
