//! A memory broker whose publishes a test can watch, slow down and refuse.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::backend::{Address, Backend, Capabilities, Counts, Intake, Part, Subscription, Survey};
use onceq_core::memory::MemoryBroker;
use onceq_core::{Error, Message, Result, Timestamp};
use parking_lot::Mutex;
use tokio::time::sleep;

#[derive(Debug)]
pub(crate) struct Tap {
    pub(crate) broker: MemoryBroker,
    pub(crate) capabilities: Capabilities,
    /// The time between storing a batch and confirming it.
    pub(crate) confirm_time: Duration,
    /// Fails a batch that holds this effect key.
    pub(crate) refuses: Option<(&'static str, Error)>,
    pub(crate) panics_on_subscribe: bool,
    /// The effect keys of each batch that was sent.
    pub(crate) batches: Mutex<Vec<Vec<String>>>,
}

impl Default for Tap {
    fn default() -> Self {
        let (broker, confirm_time, refuses, panics_on_subscribe, batches) = Default::default();
        Self {
            capabilities: MemoryBroker::capabilities(&broker).clone(),
            broker,
            confirm_time,
            refuses,
            panics_on_subscribe,
            batches,
        }
    }
}

#[async_trait]
impl Backend for Tap {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn now(&self) -> Timestamp {
        self.broker.now()
    }

    fn check(&self, message: &Message) -> Result<()> {
        self.broker.check(message)
    }

    async fn publish(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        self.batches.lock().push(batch.iter().map(|message| message.effect_key.clone()).collect());
        let results = match &self.refuses {
            Some((key, error)) if batch.iter().any(|message| message.effect_key == *key) => {
                vec![Err(error.clone()); batch.len()]
            }
            _ => self.broker.publish(queue, part, batch).await,
        };
        sleep(self.confirm_time).await;
        results
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        assert!(!self.panics_on_subscribe, "a bug in the backend");
        self.broker.subscribe(queue, intake).await
    }

    async fn exists(&self, queue: &Address) -> Result<bool> {
        self.broker.exists(queue).await
    }

    async fn create(&self, queue: &Address) -> Result<()> {
        self.broker.create(queue).await
    }

    async fn survey(&self, queues: &[Address]) -> Result<Vec<Survey>> {
        self.broker.survey(queues).await
    }

    async fn count(&self, queue: &Address) -> Result<Counts> {
        self.broker.count(queue).await
    }

    async fn delete(&self, queue: &Address) -> Result<()> {
        self.broker.delete(queue).await
    }

    async fn close(&self) {}
}
