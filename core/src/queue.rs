//! A handle on one logical queue: where publishing, consuming and review begin.

use std::collections::HashSet;
use std::sync::Arc;

use crate::backend::{Address, Part};
use crate::publisher::{Confirmation, Publisher};
use crate::store::OutboxEntry;
use crate::{Bus, Consumer, Error, IntoMessage, Message, Pull, Receiver, Result, Review, publisher};

/// A queue on a [`Bus`]. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Queue {
    bus: Bus,
    publisher: Arc<Publisher>,
}

impl Queue {
    pub(crate) fn new(bus: Bus, publisher: Arc<Publisher>) -> Self {
        Self { bus, publisher }
    }

    /// Publishes a task or a message, and returns its id once the broker has confirmed it.
    ///
    /// Concurrent calls are sent in batches. While the broker is away, it tries for 30 seconds. An
    /// error says whether the message [may have arrived](Error::may_have_arrived); so may one whose call
    /// was cancelled.
    pub async fn publish(&self, message: impl IntoMessage) -> Result<String> {
        self.bus.ensure_may_publish(self.name())?;
        let message = self.bus.prepare(message).map_err(|error| self.publish_error(error))?;
        let (item, confirmation) = self.publisher.item(message);
        self.publisher.enqueue([item]);
        confirmation.wait().await.map_err(|error| self.publish_error(error))
    }

    /// Publishes many, and returns a result for each, in order. On an ordered queue, once one fails, no
    /// later one of its sequence key is sent.
    pub async fn publish_all<M: IntoMessage>(
        &self,
        messages: impl IntoIterator<Item = M>,
    ) -> Vec<Result<String>> {
        let mut failed_keys = HashSet::new();
        let mut items = Vec::new();
        let mut submit = |message: M| {
            self.bus.ensure_may_publish(self.name())?;
            let message = message.into_message()?;
            let key = message.sequence_key.clone().filter(|_| self.is_ordered());
            if key.as_ref().is_some_and(|key| failed_keys.contains(key)) {
                return Err(publisher::behind_a_failure());
            }
            let message = self.bus.prepare(message).inspect_err(|_| failed_keys.extend(key))?;
            let (item, confirmation) = self.publisher.item(message);
            items.push(item);
            Ok(confirmation)
        };
        let confirmations: Vec<Result<Confirmation>> = messages.into_iter().map(&mut submit).collect();
        self.publisher.enqueue(items);
        let mut results = Vec::with_capacity(confirmations.len());
        for confirmation in confirmations {
            let result = async { confirmation?.wait().await }.await;
            results.push(result.map_err(|error| self.publish_error(error)));
        }
        results
    }

    /// Checks a message for this queue, to be written with a store's `enqueue` inside your own
    /// transaction. A [`Relay`](crate::Relay) publishes it after the commit.
    pub fn outbox_entry(&self, message: impl IntoMessage) -> Result<OutboxEntry> {
        self.bus.outbox_entry(self.name(), message)
    }

    /// Begins to describe a consumer.
    pub fn consumer(&self) -> Consumer {
        Consumer::new(self.clone())
    }

    /// Opens the pull interface, where you ask for deliveries and settle them yourself.
    pub async fn receiver(&self, settings: Pull) -> Result<Receiver> {
        Receiver::open(self.clone(), settings).await
    }

    /// The messages that wait for a person, on the broker or, with [`Review::store`], in a store.
    pub fn review(&self) -> Review {
        Review::new(self.clone())
    }

    /// The logical name.
    pub fn name(&self) -> &str {
        self.address().queue()
    }

    /// Whether it keeps each sequence key in order.
    pub fn is_ordered(&self) -> bool {
        self.address().ordered
    }

    /// The broker's names for the queue or topic that takes new messages: several if it is sharded.
    pub fn physical_names(&self) -> Vec<String> {
        self.bus.backend().physical_names(self.address(), Part::Main)
    }

    /// Where it lives on the broker.
    pub fn address(&self) -> &Address {
        self.publisher.address()
    }

    /// Its bus.
    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    /// Sends on messages that came from this queue, as they are. A part that is missing is made again.
    pub(crate) async fn forward(&self, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        let results = publisher::send(&**self.bus.backend(), self.address(), part, batch).await;
        let missing =
            |result: &Result<()>| matches!(result, Err(e) if e.kind() == crate::ErrorKind::NotFound);
        if results.iter().any(missing) {
            // The caller tries again later, and has the first error to report.
            let _ = self.bus.repair(self.address()).await;
        }
        results
    }

    fn publish_error(&self, error: Error) -> Error {
        error.context(format_args!("cannot publish to {:?}", self.name()))
    }
}
