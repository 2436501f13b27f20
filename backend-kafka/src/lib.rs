//! The Kafka backend of onceq. A queue is a topic and a consumer group; acknowledgements in any order and
//! delivery counts live in the group's commit metadata.

mod client;
mod cluster;
mod link;
mod names;
mod native;
mod offsets;
mod publisher;
mod record;
mod settings;
mod subscription;
mod topology;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::backend::{
    Address, Backend, Capabilities, Counting, Counts, Intake, Part, ServerUrl, Subscription, Survey,
};
use onceq_core::{Error, ErrorKind, Message, Progress, Result};

use crate::cluster::Cluster;
use crate::publisher::Publisher;
use crate::settings::Settings;
use crate::subscription::Reader;

/// How long a close waits for the clients. With the broker gone, they end in the background.
const CLOSE_WAIT: Duration = Duration::from_secs(4);

/// A connection to a Kafka cluster.
pub struct Kafka {
    cluster: Arc<Cluster>,
    publisher: Publisher,
    capabilities: Capabilities,
}

impl Kafka {
    /// Connects to `kafka://[user:password@]host:port[,host:port]`, or `kafkas://` for TLS.
    ///
    /// The options are `partitions`, `replication`, and librdkafka's settings by their own names. It fails
    /// with `Invalid` for an unknown option or one that would break the contract, with `Denied` for a wrong
    /// password or certificate, and with `Unavailable` if no broker answers.
    pub async fn connect(url: ServerUrl) -> Result<Self> {
        let cluster = Arc::new(Cluster::connect(Settings::new(url)?).await?);
        let capabilities = Capabilities {
            broker: "kafka",
            // The protocol does not tell the server's version.
            server: "Kafka".into(),
            counting: Counting::Approximate,
            delays: true,
            // A record that is refused or times out does not stop those queued behind it.
            prefix_publish: false,
            publish_batch: 4096,
            publish_slots: 4,
            max_message_bytes: cluster.settings.max_message_bytes,
            retention: None,
        };
        Ok(Self { publisher: Publisher::new(cluster.clone()), cluster, capabilities })
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kafka").field(&self.cluster.settings.url).finish()
    }
}

#[async_trait]
impl Backend for Kafka {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn check(&self, message: &Message) -> Result<()> {
        let size = record::size(message);
        let limit = self.capabilities.max_message_bytes.saturating_sub(Progress::MAX_BYTES);
        if size <= limit {
            return Ok(());
        }
        let why = format!(
            "the message takes {size} bytes with its headers, and the limit on Kafka is {limit}; \
             send less, or raise `message.max.bytes` in the URL"
        );
        Err(Error::new(ErrorKind::TooLarge, why))
    }

    async fn publish(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        self.publisher.publish(queue, part, batch).await
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        Ok(Arc::new(Reader::open(self.cluster.clone(), queue, intake).await?))
    }

    async fn exists(&self, queue: &Address) -> Result<bool> {
        let name = queue.name(Part::Main);
        Ok(self.cluster.describe(&[&name]).await?.find(&name)?.is_some())
    }

    async fn create(&self, queue: &Address) -> Result<()> {
        self.cluster.create(queue, &queue.own_parts()).await
    }

    async fn survey(&self, queues: &[Address]) -> Result<Vec<Survey>> {
        self.cluster.survey(queues).await
    }

    async fn list(&self, namespace: &str) -> Result<Vec<String>> {
        self.cluster.topics_starting_with(namespace).await
    }

    async fn has_suspects(&self, queue: &Address) -> Result<bool> {
        Ok(self.cluster.unfinished(queue, &[Part::Isolation]).await? != [0])
    }

    async fn count(&self, queue: &Address) -> Result<Counts> {
        self.cluster.count(queue).await
    }

    async fn delete(&self, queue: &Address) -> Result<()> {
        self.cluster.delete(queue).await
    }

    async fn close(&self) {
        self.cluster.link.close().await;
        self.publisher.close().await;
        let _ = tokio::time::timeout(CLOSE_WAIT, self.cluster.link.threads.wait()).await;
    }
}
