//! A connection to one broker, within one namespace: where queues are opened.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::backend::{Address, Backend, CancellationToken, Capabilities, Existing};
use crate::publisher::Publisher;
use crate::retry::FOREVER;
use crate::store::OutboxEntry;
use crate::{Error, ErrorKind, IntoMessage, Message, Queue, Result, telemetry};

/// The namespace of a bus whose URL names none.
pub const DEFAULT_NAMESPACE: &str = "onceq";

/// A connection to a broker. Clones share it, and it reconnects by itself.
#[derive(Clone, Debug)]
pub struct Bus {
    shared: Arc<Shared>,
    creates: bool,
}

#[derive(Debug)]
struct Shared {
    backend: Arc<dyn Backend>,
    namespace: String,
    closed: CancellationToken,
    /// One per queue, so that all handles share its batches and its order.
    publishers: Mutex<HashMap<String, Arc<Publisher>>>,
}

impl Bus {
    /// A bus on any backend. Queues in different namespaces never meet, on the broker or in a store.
    pub fn new(backend: Arc<dyn Backend>, namespace: &str) -> Result<Self> {
        Address::new(namespace, "queue")?;
        let (closed, publishers) = Default::default();
        let shared = Shared { backend, namespace: namespace.to_owned(), closed, publishers };
        Ok(Self { shared: Arc::new(shared), creates: true })
    }

    /// The same bus, but it creates nothing: a missing queue is an error. For credentials with no admin
    /// rights.
    #[must_use]
    pub fn verify_only(&self) -> Self {
        Self { creates: false, ..self.clone() }
    }

    /// Opens a queue, ordered or not. If it is missing, it is created unordered.
    pub async fn queue(&self, name: &str) -> Result<Queue> {
        let found = self.find(name).await?;
        self.open(found.map_or_else(|| self.address(name), Ok)?).await
    }

    /// Opens an ordered queue, and creates it if it is missing.
    pub async fn ordered_queue(&self, name: &str) -> Result<Queue> {
        match self.find(name).await? {
            Some(found) if !found.ordered => Err(Error::invalid(format!(
                "queue {name:?} exists and is not ordered; use another name, or drain and delete it first"
            ))),
            _ => self.open(self.address(name)?.with_order(true)).await,
        }
    }

    /// Opens, under the logical `name`, a queue or topic that someone else made. With `ordered`, you
    /// vouch that it gives each sequence key to one consumer at a time, in order.
    pub async fn attach(&self, name: &str, existing: Existing, ordered: bool) -> Result<Queue> {
        let mut address = self.address(name)?.with_order(ordered);
        address.existing = Some(existing);
        self.open(address).await
    }

    /// What the broker does by itself, and its limits.
    pub fn capabilities(&self) -> &Capabilities {
        self.backend().capabilities()
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        &self.shared.namespace
    }

    /// The backend beneath.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.shared.backend
    }

    /// Ends the connection. Stop consumers first: later calls fail with [`ErrorKind::Closed`].
    pub async fn close(&self) {
        self.shared.closed.cancel();
        self.backend().close().await;
    }

    /// Checks a message for the queue `name`, to be written with a store's `enqueue`.
    pub fn outbox_entry(&self, name: &str, message: impl IntoMessage) -> Result<OutboxEntry> {
        self.address(name)?;
        let message = self.prepare(message).map_err(|error| error.context(format_args!("queue {name:?}")))?;
        Ok(OutboxEntry { namespace: self.namespace().to_owned(), queue: Some(name.to_owned()), message })
    }

    pub(crate) fn address(&self, name: &str) -> Result<Address> {
        Address::new(self.namespace(), name)
    }

    /// The address of the queue `name`, if it exists.
    async fn find(&self, name: &str) -> Result<Option<Address>> {
        self.ensure_open()?;
        if let Some(attached) = self.opened(name).filter(|queue| queue.address().existing.is_some()) {
            return Ok(Some(attached.address().clone()));
        }
        let plain = self.address(name)?;
        let ordered = plain.clone().with_order(true);
        match tokio::try_join!(self.backend().exists(&plain), self.backend().exists(&ordered))? {
            (true, true) => Err(Error::invalid(format!(
                "queue {name:?} exists both ordered and unordered; drain and delete one of them"
            ))),
            (true, false) => Ok(Some(plain)),
            (false, true) => Ok(Some(ordered)),
            (false, false) => Ok(None),
        }
    }

    async fn open(&self, address: Address) -> Result<Queue> {
        self.ensure_open()?;
        if (!self.creates || address.existing.is_some()) && !self.backend().exists(&address).await? {
            let physical = self.backend().physical_names(&address, crate::backend::Part::Main).join(", ");
            let why = format!("queue {:?} does not exist on the broker as {physical}", address.queue());
            return Err(Error::new(ErrorKind::NotFound, why));
        }
        self.repair(&address).await?;
        Ok(self.handle(address))
    }

    /// Creates what is missing of a queue, if this bus may.
    pub(crate) async fn repair(&self, address: &Address) -> Result<()> {
        if self.creates { self.backend().create(address).await } else { Ok(()) }
    }

    /// A handle on a queue, with no look at the broker.
    pub(crate) fn handle(&self, address: Address) -> Queue {
        let mut publishers = self.shared.publishers.lock();
        let known = publishers.get(address.queue()).filter(|known| *known.address() == address).cloned();
        let publisher = known.unwrap_or_else(|| Publisher::new(self.backend().clone(), address));
        publishers.insert(publisher.address().queue().to_owned(), publisher.clone());
        Queue::new(self.clone(), publisher)
    }

    /// The queue `name`, which is never created here: only its owner knows whether it is ordered.
    pub(crate) async fn existing(&self, name: &str) -> Result<Queue> {
        if let Some(queue) = self.opened(name) {
            return Ok(queue);
        }
        let missing = || Error::new(ErrorKind::NotFound, format!("queue {name:?} does not exist"));
        Ok(self.handle(self.find(name).await?.ok_or_else(missing)?))
    }

    fn opened(&self, name: &str) -> Option<Queue> {
        let publisher = self.shared.publishers.lock().get(name).cloned();
        publisher.map(|publisher| Queue::new(self.clone(), publisher))
    }

    /// Completes a new message's envelope, and refuses one that cannot be delivered.
    pub(crate) fn prepare(&self, message: impl IntoMessage) -> Result<Message> {
        let mut message = message.into_message()?;
        let now = self.now();
        message.time.get_or_insert(now);
        // A message that was received and is sent on starts afresh.
        let past = std::mem::take(&mut message.progress);
        message.progress.due = past.delay.map(|delay| now + delay.min(FOREVER)).or(past.due);
        telemetry::inherit(&mut message);
        message.validate()?;
        self.backend().check(&message)?;
        Ok(message)
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.backend().now()
    }

    pub(crate) fn closed(&self) -> &CancellationToken {
        &self.shared.closed
    }

    pub(crate) fn ensure_open(&self) -> Result<()> {
        if self.closed().is_cancelled() { Err(Self::closed_error()) } else { Ok(()) }
    }

    pub(crate) fn closed_error() -> Error {
        Error::new(ErrorKind::Closed, "the bus is closed")
    }
}
