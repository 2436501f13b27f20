//! The RabbitMQ backend of onceq: [`Rabbit`] carries messages over AMQP 0-9-1, and [`Management`] is a
//! small client of the HTTP API.

mod codec;
mod drift;
mod failure;
mod layout;
mod link;
mod management;
mod publisher;
mod settings;
mod subscription;
mod topology;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::backend::{
    Address, Backend, Capabilities, Counting, Counts, Intake, Part, ServerUrl, Subscription, Survey,
};
use onceq_core::{Error, ErrorKind, Message, Result};
use tokio::time::timeout;

use crate::layout::{Profile, Route};
use crate::link::Link;
pub use crate::management::{Binding, Management, QueueInfo};
use crate::publisher::Publisher;
use crate::settings::Settings;
use crate::topology::Topology;

/// The version is only for reports, so a slow Management API must not hold up a worker's start.
const VERSION_PATIENCE: Duration = Duration::from_secs(3);

/// A RabbitMQ server or cluster.
///
/// It keeps a connection each for topology, publishing and consuming, so that a resource alarm, which
/// blocks publishers, never holds back an acknowledgement.
#[derive(Debug)]
pub struct Rabbit {
    capabilities: Capabilities,
    profile: Profile,
    frame_max: usize,
    topology: Topology,
    publisher: Publisher,
    consuming: Arc<Link>,
}

impl Rabbit {
    /// Connects to the first node of an `amqp://` or `amqps://` URL that answers.
    ///
    /// A wrong password, virtual host or certificate is [`ErrorKind::Denied`].
    pub async fn connect(url: ServerUrl) -> Result<Self> {
        let settings = Arc::new(Settings::parse(url)?);
        let management = Management::from_settings(&settings)?;
        let link = |purpose| Link::new(settings.clone(), purpose);
        let admin = link("topology");
        let (connection, server) =
            tokio::try_join!(admin.connection(), async { Ok(server_name(management.as_ref()).await) })?;
        let profile = settings.profile;
        let (broker, counting) = match profile {
            Profile::Quorum => ("rabbit", Counting::Exact),
            Profile::Classic => ("rabbit-classic", Counting::FlagOnly),
        };
        Ok(Self {
            capabilities: Capabilities {
                broker,
                server,
                counting,
                delays: profile == Profile::Quorum,
                // The channel stays open after a return or a nack. If a binding is repaired or a full
                // queue drains in the middle of a batch, later messages arrive without the earlier.
                prefix_publish: false,
                publish_batch: 512,
                publish_slots: 4,
                max_message_bytes: settings.max_message_bytes,
                retention: None,
            },
            profile,
            frame_max: connection.configuration().frame_max() as usize,
            topology: Topology::new(admin, management, profile),
            publisher: Publisher::new(link("publish"), settings.max_message_bytes),
            consuming: Arc::new(link("consume")),
        })
    }

    /// The client of the Management API, if the URL has the option `management`.
    pub fn management(&self) -> Option<&Management> {
        self.topology.management()
    }

    /// Sends to a delay step, which is declared when the broker turns out not to have it.
    async fn publish_delayed(&self, queue: &Address, step: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        if queue.ordered || !self.capabilities.delays {
            let name = queue.name(Part::Main);
            let error = Error::invalid(format!("{name} has no delay steps: it is ordered or classic"));
            return vec![Err(error); batch.len()];
        }
        let route = Route::to(queue, step);
        let mut results = self.publisher.publish(&route, batch).await;
        let unrouted = |error: &Error| error.kind() == ErrorKind::NotFound && !error.may_have_arrived();
        let (slots, again): (Vec<_>, Vec<_>) = (results.iter_mut().zip(batch))
            .filter(|(result, _)| result.as_ref().is_err_and(unrouted))
            .map(|(result, message)| (result, message.clone()))
            .unzip();
        if !again.is_empty() {
            let second = match self.topology.create_step(queue, step).await {
                Ok(()) => self.publisher.publish(&route, &again).await,
                Err(error) => vec![Err(error); again.len()],
            };
            slots.into_iter().zip(second).for_each(|(slot, result)| *slot = result);
        }
        results
    }
}

async fn server_name(management: Option<&Management>) -> String {
    if let Some(management) = management {
        match timeout(VERSION_PATIENCE, management.version()).await {
            Ok(Ok(version)) => return format!("RabbitMQ {version}"),
            Ok(Err(error)) => tracing::warn!(%error, "cannot read RabbitMQ's version"),
            Err(_) => tracing::warn!("RabbitMQ's Management API is slow to answer"),
        }
    }
    "RabbitMQ".into()
}

#[async_trait]
impl Backend for Rabbit {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn physical_names(&self, queue: &Address, part: Part) -> Vec<String> {
        layout::names(queue, part)
    }

    fn check(&self, message: &Message) -> Result<()> {
        codec::check(message, self.capabilities.max_message_bytes, self.frame_max)
    }

    async fn publish(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        match part {
            Part::Delay(_) => self.publish_delayed(queue, part, batch).await,
            _ => self.publisher.publish(&Route::to(queue, part), batch).await,
        }
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        self.topology.require_order(queue).await?;
        let opened = subscription::open(self.consuming.clone(), self.profile, queue, intake).await;
        opened.map_err(|error| error.context(format_args!("cannot consume {}", queue.name(intake.part))))
    }

    async fn exists(&self, queue: &Address) -> Result<bool> {
        self.topology.exists(queue).await
    }

    async fn create(&self, queue: &Address) -> Result<()> {
        self.topology.create(queue).await
    }

    async fn survey(&self, queues: &[Address]) -> Result<Vec<Survey>> {
        self.topology.survey(queues).await
    }

    async fn list(&self, _namespace: &str) -> Result<Vec<String>> {
        let Some(management) = self.management() else { return Ok(Vec::new()) };
        Ok(management.queues().await?.into_iter().map(|queue| queue.name).collect())
    }

    async fn count(&self, queue: &Address) -> Result<Counts> {
        self.topology.count(queue).await
    }

    async fn has_suspects(&self, queue: &Address) -> Result<bool> {
        self.topology.has_suspects(queue).await
    }

    async fn delete(&self, queue: &Address) -> Result<()> {
        self.topology.delete(queue).await
    }

    async fn close(&self) {
        tokio::join!(self.topology.close(), self.publisher.close(), self.consuming.close());
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
