//! Ways to take messages with no consumer: from the backend alone, and through the pull interface.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use onceq::backend::{Incoming, Intake, Part, Settlement, Subscription};
use onceq::{Delivery, Message, Receiver};
use tokio_util::task::AbortOnDropHandle;

use super::Stage;
use crate::history::Step;

const LEASE: Duration = Duration::from_secs(20);

/// A subscription with no engine above it.
pub(crate) struct Bare {
    stage: Stage,
    subscription: Arc<dyn Subscription>,
    _renewing: AbortOnDropHandle<()>,
}

impl Stage {
    pub(crate) async fn subscribe(&self) -> Result<Bare> {
        let (part, waits_on_broker) = (Part::Main, !self.queue.is_ordered());
        let intake = Intake { part, max_messages: 64, max_bytes: 32 << 20, lease: LEASE, waits_on_broker };
        let subscription = self.bus.backend().subscribe(self.address(), &intake).await?;
        let renewed = subscription.clone();
        let renewing = tokio::spawn(async move {
            while renewed.renew().await.is_ok() {
                tokio::time::sleep(LEASE / 4).await;
            }
        });
        Ok(Bare { stage: self.clone(), subscription, _renewing: AbortOnDropHandle::new(renewing) })
    }

    /// Publishes through the backend alone, which checks nothing first.
    pub(crate) async fn publish_bare(&self, part: Part, messages: &[Message]) -> Vec<onceq::Result<()>> {
        let batch: Vec<_> = messages.iter().cloned().map(Arc::new).collect();
        let results = self.bus.backend().publish(self.address(), part, &batch).await;
        messages.iter().zip(&results).for_each(|(message, result)| self.sent(message, result.as_ref().err()));
        results
    }

    pub(crate) async fn pull(&self, receiver: &Receiver) -> Result<Delivery> {
        let delivery = self.soon("a delivery", receiver.receive()).await??;
        self.mark(&delivery.message().id, Step::Received);
        Ok(delivery)
    }

    /// Applies a pulled message, and acknowledges it.
    pub(crate) async fn apply(&self, delivery: Delivery) -> Result<()> {
        self.mark(&delivery.message().id, Step::Effect);
        Ok(delivery.ack().await?)
    }
}

impl Bare {
    pub(crate) async fn next(&self) -> Result<Incoming> {
        let batch = self.stage.soon("a delivery", self.subscription.receive(1)).await??;
        let incoming = batch.into_iter().next().context("`receive` returned no delivery")?;
        self.stage.mark(&incoming.message.id, Step::Received);
        Ok(incoming)
    }

    pub(crate) async fn apply(&self, incoming: &Incoming) -> Result<()> {
        self.stage.mark(&incoming.message.id, Step::Effect);
        Ok(self.subscription.settle(&[(incoming.tag, Settlement::Ack)]).await?)
    }

    pub(crate) async fn release(&self, incoming: &Incoming) -> Result<()> {
        self.stage.mark(&incoming.message.id, Step::Released);
        Ok(self.subscription.settle(&[(incoming.tag, Settlement::Release)]).await?)
    }

    pub(crate) async fn close(self) -> Result<()> {
        Ok(self.subscription.close().await?)
    }
}
