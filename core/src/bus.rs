//! A connection to one broker, within one namespace: where queues are opened.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::backend::{Address, Backend, CancellationToken, Capabilities, Existing, INTERNAL};
use crate::publisher::Publisher;
use crate::retry::FOREVER;
use crate::store::{IntoStore, OutboxEntry};
use crate::topology::{Routes, Table};
use crate::{Error, ErrorKind, IntoMessage, Message, Propagator, Queue, Result, Status, telemetry};

/// The namespace of a bus whose URL names none.
pub const DEFAULT_NAMESPACE: &str = "onceq";
/// How long opening a queue waits for fresh routes, before it goes by the last known ones.
const ROUTES_PATIENCE: Duration = Duration::from_secs(3);

/// A connection to a broker. Clones share it, and it reconnects by itself.
#[derive(Clone, Debug)]
pub struct Bus {
    shared: Arc<Shared>,
    creates: bool,
    system: Option<Arc<str>>,
}

#[derive(Debug)]
struct Shared {
    backend: Arc<dyn Backend>,
    namespace: String,
    closed: CancellationToken,
    /// One per queue, so that all handles share its batches and its order.
    publishers: Mutex<HashMap<String, Arc<Publisher>>>,
    routes: Arc<Routes>,
    propagator: OnceLock<Box<dyn Propagator>>,
}

impl Bus {
    /// A bus on any backend. Queues in different namespaces never meet, on the broker or in a store.
    pub fn new(backend: Arc<dyn Backend>, namespace: &str) -> Result<Self> {
        Address::new(namespace, "queue")?;
        let (closed, publishers, propagator) = Default::default();
        let routes = Routes::new(namespace, CancellationToken::clone(&closed));
        let shared =
            Shared { backend, namespace: namespace.to_owned(), closed, publishers, routes, propagator };
        Ok(Self { shared: Arc::new(shared), creates: true, system: None })
    }

    /// The same bus, but it creates nothing: a missing queue is an error. For credentials with no admin
    /// rights.
    #[must_use]
    pub fn verify_only(&self) -> Self {
        Self { creates: false, ..self.clone() }
    }

    /// The same bus, acting for `system`. Only through it, its queues and their handlers can anything be
    /// published to that system's internal queues, `internal:SYSTEM.QUEUE`.
    #[must_use]
    pub fn as_system(&self, system: &str) -> Self {
        Self { system: Some(system.into()), ..self.clone() }
    }

    /// Takes its routes from the topology in `store`, now and whenever they change. While the database is
    /// away, the last known ones hold.
    ///
    /// A [`Reconciler`](crate::topology::Reconciler) does this for its bus, and so does a consumer or a
    /// relay that has a store.
    pub async fn follow(&self, store: impl IntoStore) -> Result<()> {
        self.routes().follow(store.into_store().catalog().ok_or_else(Routes::no_catalog)?);
        self.routes().refresh().await.map(drop)
    }

    /// Joins the spans of this bus and its clones to your tracer. It can be set once.
    pub fn propagate(&self, propagator: impl Propagator) -> Result<()> {
        let set = self.shared.propagator.set(Box::new(propagator));
        set.map_err(|_| Error::invalid("this bus has a propagator already"))
    }

    /// Begins to ask what queues hold.
    pub fn status(&self) -> Status {
        Status::new(self.clone())
    }

    /// Opens a queue, ordered or not. If it is missing, it is created: as the topology declares it, or
    /// else unordered.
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
            Some(found) => self.open(found).await,
            None => self.open(self.address(name)?.with_order(true)).await,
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
        self.ensure_may_reach(name)?;
        let message = self.prepare(message).map_err(|error| error.context(format_args!("queue {name:?}")))?;
        Ok(OutboxEntry { namespace: self.namespace().to_owned(), queue: Some(name.to_owned()), message })
    }

    pub(crate) fn address(&self, name: &str) -> Result<Address> {
        Address::new(self.namespace(), name)
    }

    /// The address of the queue `name`, if it is declared or exists.
    async fn find(&self, name: &str) -> Result<Option<Address>> {
        self.ensure_open()?;
        let table = self.fresh_table().await.unwrap_or_else(|_| self.routes().last().unwrap_or_default());
        match table.address(name)? {
            Some(declared) => Ok(Some(declared.clone())),
            None => self.look_up(name).await,
        }
    }

    async fn fresh_table(&self) -> Result<Arc<Table>> {
        let late = |_| Error::unavailable("the store is slow to give the routes");
        Ok(timeout(ROUTES_PATIENCE, self.routes().refresh()).await.map_err(late)??.unwrap_or_default())
    }

    /// The address of the queue `name`, if the broker has it.
    pub(crate) async fn look_up(&self, name: &str) -> Result<Option<Address>> {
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
        if self.creates {
            self.backend().create(&address).await?;
        }
        Ok(self.handle(address))
    }

    /// Creates what is missing of a queue, if this bus may, and unless the topology has removed it.
    pub(crate) async fn repair(&self, address: &Address) -> Result<()> {
        if !self.creates {
            return Ok(());
        }
        // With the store away, only a queue that was last seen in good standing is made again.
        let standing = || self.routes().last().filter(|table| !table.is_leaving(address.queue()));
        self.fresh_table().await.or_else(|error| standing().ok_or(error))?.address(address.queue())?;
        self.backend().create(address).await
    }

    /// A handle on a queue, with no look at the broker.
    pub(crate) fn handle(&self, address: Address) -> Queue {
        Queue::new(self.clone(), self.publisher(&address))
    }

    pub(crate) fn publisher(&self, address: &Address) -> Arc<Publisher> {
        let mut publishers = self.shared.publishers.lock();
        if let Some(known) = publishers.get(address.queue()).filter(|known| known.address() == address) {
            return known.clone();
        }
        let publisher = Publisher::new(self.backend().clone(), address.clone());
        publishers.insert(address.queue().to_owned(), publisher.clone());
        publisher
    }

    /// The queue `name`, which is never created here: only its owner knows whether it is ordered.
    pub(crate) async fn existing(&self, name: &str) -> Result<Queue> {
        if let Some(declared) = self.routes().table().await?.unwrap_or_default().address(name)? {
            return Ok(self.handle(declared.clone()));
        } else if let Some(queue) = self.opened(name) {
            return Ok(queue);
        }
        Ok(self.handle(self.find(name).await?.ok_or_else(|| Self::missing(name))?))
    }

    pub(crate) fn missing(name: &str) -> Error {
        Error::new(ErrorKind::NotFound, format!("queue {name:?} does not exist"))
    }

    pub(crate) fn opened_addresses(&self) -> Vec<Address> {
        self.shared.publishers.lock().values().map(|publisher| publisher.address().clone()).collect()
    }

    pub(crate) fn ensure_may_publish(&self, name: &str) -> Result<()> {
        self.ensure_open()?;
        self.ensure_may_reach(name)
    }

    fn ensure_may_reach(&self, name: &str) -> Result<()> {
        match owner(name) {
            Some(owner) if self.system.as_deref() != Some(owner) => Err(Error::new(
                ErrorKind::Denied,
                format!("{name:?} is internal: only the system {owner:?} publishes to it (`Bus::as_system`)"),
            )),
            _ => Ok(()),
        }
    }

    /// This bus, for the relay: a message in the outbox was checked when it was put there.
    pub(crate) fn as_owner_of(&self, name: &str) -> Self {
        Self { system: owner(name).map(Into::into), ..self.clone() }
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
        telemetry::stamp(self, &mut message);
        message.validate()?;
        self.backend().check(&message)?;
        Ok(message)
    }

    pub(crate) fn routes(&self) -> &Arc<Routes> {
        &self.shared.routes
    }

    pub(crate) fn propagator(&self) -> Option<&dyn Propagator> {
        self.shared.propagator.get().map(Box::as_ref)
    }

    pub(crate) fn may_create(&self) -> bool {
        self.creates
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

/// The system that the queue `name` is internal to.
fn owner(name: &str) -> Option<&str> {
    name.strip_prefix(INTERNAL)?.split('.').next()
}
