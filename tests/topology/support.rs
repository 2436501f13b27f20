//! What the tests share: a task, a bus in memory whose calls are counted and can fail, and waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use onceq::backend::{Address, Backend, Capabilities, Counts, Intake, Part, Subscription, Survey};
use onceq::memory::{MemoryBroker, MemoryStore};
use onceq::store::*;
use onceq::topology::{Change, Entry, Event, Reconciler, Topology};
use onceq::{Bus, Error, Message, Result, Task, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

pub(crate) const KIND: &str = "order.placed";
pub(crate) const BILLING: &str = "billing.order.placed";
pub(crate) const SHIPPING: &str = "shipping.order.placed";
pub(crate) const SECOND: Duration = Duration::from_secs(1);
/// The shortest that is allowed.
pub(crate) const GRACE: Duration = Duration::from_secs(11);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Order(pub(crate) u64);

impl Task for Order {
    const KIND: &str = KIND;
    const SCHEMA: &str = "1";

    fn effect_key(&self) -> String {
        self.0.to_string()
    }
}

pub(crate) fn subscriber(system: &str) -> Entry {
    Entry::subscription(system, KIND)
}

pub(crate) fn lines(events: &[Event]) -> Vec<String> {
    events.iter().map(Event::to_string).collect()
}

pub(crate) fn changes(events: &[Event]) -> Vec<Change> {
    events.iter().map(|event| event.change).collect()
}

pub(crate) fn background<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(work))
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + 180 * SECOND;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(SECOND / 20).await;
    }
}

/// One process's view of a broker and a store in memory.
pub(crate) struct Bench {
    pub(crate) bus: Bus,
    pub(crate) broker: Arc<Watched>,
    pub(crate) store: MemoryStore,
}

impl Bench {
    pub(crate) fn new() -> Self {
        Self::on(Arc::default(), MemoryStore::default())
    }

    fn on(broker: Arc<Watched>, store: MemoryStore) -> Self {
        Self { bus: Bus::new(broker.clone(), "shop").unwrap(), broker, store }
    }

    pub(crate) fn other_process(&self) -> Self {
        Self::on(self.broker.clone(), self.store.clone())
    }

    pub(crate) fn reconciler(&self, entries: impl IntoIterator<Item = Entry>) -> Reconciler {
        let topology = Topology::new(entries).unwrap();
        Reconciler::new(&self.bus).store(self.store.clone()).grace(GRACE).declare(topology)
    }

    /// Each call has a new reconciler, as after a restart.
    pub(crate) async fn apply(&self, entries: impl IntoIterator<Item = Entry>) -> Vec<Event> {
        self.reconciler(entries).apply().await.unwrap()
    }

    pub(crate) async fn exists(&self, name: &str) -> bool {
        self.broker.inner.exists(&address(name)).await.unwrap()
    }

    pub(crate) async fn ready(&self, name: &str) -> u64 {
        self.broker.inner.count(&address(name)).await.unwrap().ready
    }
}

pub(crate) fn address(name: &str) -> Address {
    Address::new("shop", name).unwrap()
}

/// The memory broker, with its administrative calls noted and its answers open to change.
#[derive(Debug, Default)]
pub(crate) struct Watched {
    pub(crate) inner: MemoryBroker,
    pub(crate) calls: Mutex<Vec<&'static str>>,
    /// Added to the next counts, one each.
    pub(crate) extra_ready: Mutex<Vec<u64>>,
    pub(crate) counts: Mutex<Counts>,
    pub(crate) drift: Mutex<Vec<String>>,
    /// A logical queue that cannot be made.
    pub(crate) refused: Mutex<String>,
}

impl Watched {
    /// It yields, so that replicas interleave.
    async fn note(&self, call: &'static str) {
        self.calls.lock().push(call);
        tokio::task::yield_now().await;
    }

    /// A queue that someone else made under the physical name of `name`.
    pub(crate) async fn make_by_hand(&self, name: &str) {
        let mut waits = address(name);
        self.inner.create(&waits).await.unwrap();
        waits.existing = Some(onceq::backend::Existing { name: waits.name(Part::Main), group: None });
        self.inner.delete(&waits).await.unwrap();
    }
}

#[async_trait]
impl Backend for Watched {
    fn capabilities(&self) -> &Capabilities {
        self.inner.capabilities()
    }

    fn now(&self) -> Timestamp {
        self.inner.now()
    }

    fn check(&self, message: &Message) -> Result<()> {
        self.inner.check(message)
    }

    async fn publish(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        self.inner.publish(queue, part, batch).await
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        self.inner.subscribe(queue, intake).await
    }

    async fn exists(&self, queue: &Address) -> Result<bool> {
        self.note("exists").await;
        self.inner.exists(queue).await
    }

    async fn create(&self, queue: &Address) -> Result<()> {
        self.note("create").await;
        if *self.refused.lock() == queue.queue() {
            return Err(Error::new(onceq::ErrorKind::Denied, "no right to create it"));
        }
        self.inner.create(queue).await
    }

    async fn survey(&self, queues: &[Address]) -> Result<Vec<Survey>> {
        self.note("survey").await;
        let mut surveys = self.inner.survey(queues).await?;
        surveys.iter_mut().for_each(|survey| survey.drift.clone_from(&self.drift.lock()));
        Ok(surveys)
    }

    async fn list(&self, namespace: &str) -> Result<Vec<String>> {
        self.inner.list(namespace).await
    }

    async fn count(&self, queue: &Address) -> Result<Counts> {
        self.note("count").await;
        let (counts, Counts { staleness, partial, .. }) =
            (self.inner.count(queue).await?, self.counts.lock().clone());
        let ready = counts.ready + self.extra_ready.lock().pop().unwrap_or_default();
        Ok(Counts { ready, staleness, partial, ..counts })
    }

    async fn delete(&self, queue: &Address) -> Result<()> {
        self.note("delete").await;
        self.inner.delete(queue).await
    }

    async fn close(&self) {}
}

/// A store of which only the catalogue answers, until it is taken down.
#[derive(Clone, Debug)]
pub(crate) struct Remote {
    inner: Arc<dyn Catalog>,
    pub(crate) down: Arc<AtomicBool>,
    pub(crate) calls: Arc<AtomicUsize>,
    /// Makes every change look like none.
    pub(crate) version_stuck: Arc<AtomicBool>,
}

impl Remote {
    pub(crate) fn of(store: &MemoryStore) -> Self {
        let (down, calls, version_stuck) = Default::default();
        Self { inner: store.catalog().unwrap(), down, calls, version_stuck }
    }

    fn call(&self) -> Result<&dyn Catalog> {
        self.calls.fetch_add(1, SeqCst);
        if self.down.load(SeqCst) { away() } else { Ok(&*self.inner) }
    }

    fn shown(&self, version: u64) -> u64 {
        if self.version_stuck.load(SeqCst) { 0 } else { version }
    }
}

fn away<T>() -> Result<T> {
    Err(Error::unavailable("the database is down"))
}

#[async_trait]
impl Catalog for Remote {
    async fn version(&self, namespace: &str) -> Result<u64> {
        Ok(self.shown(self.call()?.version(namespace).await?))
    }

    async fn read(&self, namespace: &str) -> Result<Contents> {
        let contents = self.call()?.read(namespace).await?;
        Ok(Contents { version: self.shown(contents.version), ..contents })
    }

    async fn declare(&self, namespace: &str, entries: &[Entry]) -> Result<()> {
        self.call()?.declare(namespace, entries).await
    }

    async fn record(&self, namespace: &str, version: u64, state: &str) -> Result<bool> {
        self.call()?.record(namespace, version, state).await
    }
}

#[async_trait]
impl Store for Remote {
    async fn open(&self, _: &str, _: &[Subject], _: Duration) -> Result<(Box<dyn Transaction>, Vec<Facts>)> {
        away()
    }

    async fn take_due(&self, _: &str, _: Lease, _: usize, _: usize) -> Result<Due> {
        away()
    }

    async fn renew(&self, _: &str, _: &[Hold], _: Duration) -> Result<Vec<bool>> {
        away()
    }

    async fn hand_back(&self, _: &str, _: &[(Uuid, Uuid)]) -> Result<()> {
        away()
    }

    async fn rows(&self, _: &str, _: &Filter) -> Result<Vec<Stored>> {
        away()
    }

    async fn decisions(&self, _: &str, _: &str) -> Result<Vec<Decision>> {
        away()
    }

    async fn backlog(&self, _: Option<&str>) -> Result<Vec<Backlog>> {
        away()
    }

    async fn ledger_entry(&self, _: &str, _: &str) -> Result<Option<LedgerEntry>> {
        away()
    }

    async fn prune(&self, _: Option<&str>, _: Duration) -> Result<Pruned> {
        away()
    }

    async fn take_outbox(
        &self,
        _: &str,
        _: usize,
        _: usize,
        _: Duration,
    ) -> Result<Option<(Box<dyn OutboxBatch>, Vec<OutboxRow>)>> {
        away()
    }

    async fn outbox_changed(&self, _: u64) -> u64 {
        std::future::pending().await
    }

    fn catalog(&self) -> Option<Arc<dyn Catalog>> {
        Some(Arc::new(self.clone()))
    }
}
