//! What each queue holds, from the broker and the store together.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::backend::{Address, Part};
use crate::store::{Backlog, IntoStore, Store};
use crate::topology::{Table, canary};
use crate::{Bus, Result};

const PARALLEL_COUNTS: usize = 8;

/// Asks what queues hold. Get one from [`Bus::status`]. It creates nothing.
#[derive(Clone, Debug)]
#[must_use = "it asks nothing until `queue` or `all` is called"]
pub struct Status {
    bus: Bus,
    store: Option<Arc<dyn Store>>,
}

/// What one queue holds. `None` is a figure that this broker, or the lack of a store, cannot give.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The logical name.
    pub queue: String,
    /// Whether it keeps each sequence key in order.
    pub ordered: bool,
    /// Whether the broker has it. A queue can be declared, or have rows in the store, and be missing.
    pub exists: bool,
    /// Whether it is marked for removal.
    pub marked: bool,
    /// Messages that wait for a consumer. Kafka counts those in flight here.
    pub ready: u64,
    /// Messages that are delivered and not settled.
    pub in_flight: Option<u64>,
    /// Consumers that are subscribed.
    pub consumers: Option<u64>,
    /// Messages that wait for a time, a retry or a turn to run alone, on the broker or in the store.
    pub delayed: u64,
    /// Sequence keys that have a message waiting.
    pub blocked_keys: u64,
    /// Messages that wait behind another of their key.
    pub behind: u64,
    /// Records in review, on the broker or in the store.
    pub review: u64,
    /// The age of the oldest record in the store's review.
    pub oldest_review: Option<Duration>,
    /// Messages for it that are still in the outbox.
    pub outbox: u64,
    /// How long the broker keeps a message, if it insists on a limit.
    pub retention: Option<Duration>,
    /// How old the broker's figures may be.
    pub staleness: Duration,
}

impl Status {
    pub(crate) fn new(bus: Bus) -> Self {
        Self { bus, store: None }
    }

    /// Adds what waits in `store`, and the queues of its topology.
    pub fn store(self, store: impl IntoStore) -> Self {
        Self { store: Some(store.into_store()), ..self }
    }

    /// One queue. It is an error if neither the broker, the topology nor the store knows it.
    pub async fn queue(&self, name: &str) -> Result<QueueStatus> {
        let (table, plain) = (self.table().await?, self.bus.address(name)?);
        let backlog = self.backlogs(Some(&plain.qualified())).await?.remove(name);
        let address = match table.addresses().find(|address| address.queue() == name) {
            Some(declared) => declared.clone(),
            None => match self.bus.look_up(name).await? {
                Some(found) => found,
                None if backlog.is_some() => plain,
                None => return Err(Bus::missing(name)),
            },
        };
        self.count(address, &table, backlog).await
    }

    /// Every queue that the topology, the store or the broker's own list names, by name.
    pub async fn all(&self) -> Result<Vec<QueueStatus>> {
        let namespace = self.bus.namespace();
        let (table, mut backlogs, listed) =
            tokio::try_join!(self.table(), self.backlogs(None), self.bus.backend().list(namespace))?;
        let listed = listed.iter().filter_map(|name| Address::from_physical(namespace, name));
        let known = listed.chain(self.bus.opened_addresses()).filter(|a| table.address(a.queue()).is_ok());
        let mut queues: BTreeMap<_, _> =
            known.chain(table.addresses().cloned()).map(|queue| (queue.queue().to_owned(), queue)).collect();
        for name in backlogs.keys() {
            if !queues.contains_key(name) {
                let found = self.bus.look_up(name).await?;
                queues.insert(name.clone(), found.map_or_else(|| self.bus.address(name), Ok)?);
            }
        }
        queues.remove(canary(namespace)?.queue());
        let counts =
            queues.into_iter().map(|(name, queue)| self.count(queue, &table, backlogs.remove(&name)));
        stream::iter(counts.collect::<Vec<_>>()).buffered(PARALLEL_COUNTS).try_collect().await
    }

    async fn table(&self) -> Result<Arc<Table>> {
        self.bus.ensure_open()?;
        self.bus.routes().offer(self.store.as_ref().and_then(|store| store.catalog()));
        Ok(self.bus.routes().refresh().await?.unwrap_or_default())
    }

    /// By logical name.
    async fn backlogs(&self, qualified: Option<&str>) -> Result<HashMap<String, Backlog>> {
        let Some(store) = &self.store else { return Ok(HashMap::new()) };
        let prefix = format!("{}.", self.bus.namespace());
        let named = |backlog: Backlog| Some((backlog.queue.strip_prefix(&prefix)?.to_owned(), backlog));
        Ok(store.backlog(qualified).await?.into_iter().filter_map(named).collect())
    }

    async fn count(&self, queue: Address, table: &Table, backlog: Option<Backlog>) -> Result<QueueStatus> {
        let (backend, backlog) = (self.bus.backend(), backlog.unwrap_or_default());
        let (exists, counts) = tokio::try_join!(backend.exists(&queue), backend.count(&queue))
            .map_err(|error| error.context(format_args!("cannot count {}", queue.name(Part::Main))))?;
        Ok(QueueStatus {
            queue: queue.queue().to_owned(),
            ordered: queue.ordered,
            exists,
            marked: table.is_leaving(queue.queue()),
            ready: counts.ready,
            in_flight: counts.in_flight.filter(|_| !counts.partial),
            consumers: counts.consumers,
            delayed: counts.delayed + counts.isolated + backlog.waiting,
            blocked_keys: backlog.blocked_keys,
            behind: backlog.behind,
            review: counts.review + backlog.review,
            oldest_review: backlog.oldest_review,
            outbox: backlog.outbox,
            retention: backend.capabilities().retention,
            staleness: counts.staleness,
        })
    }
}
