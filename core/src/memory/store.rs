//! The memory store. It behaves like a database: locks are waited for, and a silent holder loses them.

use std::any::Any;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::tables::{Tables, until};
use super::{Clock, MemoryCatalog};
use crate::store::{
    Backlog, Catalog, Changes, Decision, Due, Facts, Filter, Hold, Lease, LedgerEntry, OutboxBatch,
    OutboxEntry, OutboxRow, Pruned, Relayed, Store, Stored, Subject, Transaction, Transactional,
};
use crate::{Error, ErrorKind, Message, Result};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// A store in the process, which is as durable as the process. Clones share its tables.
#[derive(Clone, Default)]
pub struct MemoryStore {
    state: Arc<Mutex<State>>,
    unlocked: Arc<Notify>,
    enqueued: Arc<Notify>,
    catalog: Arc<MemoryCatalog>,
    clock: Clock,
}

/// What a handler writes its effect to in a [`MemoryStore`]: a log of text.
#[derive(Debug, Default)]
pub struct MemoryConnection(Vec<String>);

impl MemoryConnection {
    /// Appends to [`MemoryStore::effects`], if the transaction commits.
    pub fn write(&mut self, effect: impl Into<String>) {
        self.0.push(effect.into());
    }
}

#[derive(Default)]
struct State {
    queues: BTreeMap<String, Tables>,
    effects: Vec<String>,
    outbox: BTreeMap<u64, Unsent>,
    last_enqueued: u64,
    /// Each lock's holder, and when that loses it.
    locks: BTreeMap<Lock, (Uuid, Instant)>,
}

struct Unsent {
    entry: OutboxEntry,
    failures: u32,
    deferred_until: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Lock {
    Key(String, String),
    Effect(String, String),
    Outbox(String),
}

#[derive(Debug)]
struct Locked {
    store: MemoryStore,
    holder: Uuid,
    locks: Vec<Lock>,
    expires: Instant,
}

impl MemoryStore {
    /// What committed transactions wrote, in the order of their commits.
    pub fn effects(&self) -> Vec<String> {
        self.state.lock().effects.clone()
    }

    /// Commits an outbox entry by itself.
    pub fn enqueue(&self, entry: OutboxEntry) {
        let mut state = self.state.lock();
        state.last_enqueued += 1;
        let number = state.last_enqueued;
        state.outbox.insert(number, Unsent { entry, failures: 0, deferred_until: None });
        self.enqueued.notify_waiters();
    }

    fn tables<T>(&self, queue: &str, with: impl FnOnce(&mut Tables) -> T) -> T {
        with(self.state.lock().queues.entry(queue.to_owned()).or_default())
    }

    /// Takes all the locks or none. The error is when the one in the way expires.
    fn try_lock(&self, locks: &[Lock], patience: Duration) -> Result<Locked, Instant> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let ends = locks.iter().filter_map(|lock| state.locks.get(lock)).map(|(_, expires)| *expires);
        if let Some(expires) = ends.max().filter(|expires| *expires > now) {
            return Err(expires);
        }
        let (holder, expires) = (Uuid::new_v4(), now + patience);
        state.locks.extend(locks.iter().map(|lock| (lock.clone(), (holder, expires))));
        Ok(Locked { store: self.clone(), holder, locks: locks.to_vec(), expires })
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn open(
        &self,
        queue: &str,
        subjects: &[Subject],
        patience: Duration,
    ) -> Result<(Box<dyn Transaction>, Vec<Facts>)> {
        let keys = subjects.iter().filter_map(|subject| Some(Lock::Key(queue.into(), subject.key.clone()?)));
        let effects = subjects.iter().map(|subject| Lock::Effect(queue.into(), subject.effect_key.clone()));
        let (locks, deadline): (Vec<_>, _) = (keys.chain(effects).collect(), Instant::now() + LOCK_TIMEOUT);
        let locked = loop {
            let unlocked = self.unlocked.notified();
            match self.try_lock(&locks, patience) {
                Ok(locked) => break locked,
                Err(_) if Instant::now() >= deadline => {
                    return Err(Error::new(ErrorKind::Contended, "lock timeout"));
                }
                Err(expires) => drop(timeout_at(expires.min(deadline), unlocked).await),
            }
        };
        let facts =
            self.tables(queue, |tables| subjects.iter().map(|subject| tables.facts(subject)).collect());
        let (queue, subjects, connection) =
            (queue.to_owned(), subjects.to_vec(), MemoryConnection::default());
        Ok((Box::new(Open { locked, queue, subjects, connection }), facts))
    }

    async fn take_due(&self, queue: &str, lease: Lease, max_rows: usize, max_bytes: usize) -> Result<Due> {
        Ok(self.tables(queue, |tables| tables.take_due(lease, max_rows, max_bytes)))
    }

    async fn renew(&self, queue: &str, holds: &[Hold], duration: Duration) -> Result<Vec<bool>> {
        Ok(self.tables(queue, |tables| holds.iter().map(|hold| tables.renew(hold, duration)).collect()))
    }

    async fn hand_back(&self, queue: &str, rows: &[(Uuid, Uuid)]) -> Result<()> {
        self.tables(queue, |tables| {
            rows.iter().for_each(|&(identity, token)| tables.hand_back(identity, token))
        });
        Ok(())
    }

    async fn rows(&self, queue: &str, filter: &Filter) -> Result<Vec<Stored>> {
        let matches = |Stored { subject, row, message, .. }: &Stored| {
            row.state == filter.state
                && (filter.ids.is_empty() || filter.ids.contains(&subject.id))
                && filter.reason.is_none_or(|reason| row.verdict.as_ref().is_some_and(|v| v.reason == reason))
                && filter.kind.as_ref().is_none_or(|kind| *kind == message.kind)
        };
        Ok(self.tables(queue, |tables| {
            let rows = tables.waiting.range(filter.after.saturating_add(1)..).map(|(&position, waiting)| {
                let (subject, message) = (waiting.subject.clone(), Message::clone(&waiting.message));
                Stored { subject, row: waiting.row(), message, position, since: self.clock.at(waiting.since) }
            });
            within(rows.filter(matches), filter.max_rows, filter.max_bytes, |row| &row.message)
        }))
    }

    async fn decisions(&self, queue: &str, id: &str) -> Result<Vec<Decision>> {
        Ok(self
            .tables(queue, |tables| tables.decisions.iter().filter(|made| made.id == id).cloned().collect()))
    }

    async fn backlog(&self, queue: Option<&str>) -> Result<Vec<Backlog>> {
        let state = self.state.lock();
        let with_rows = state.queues.iter().filter(|(_, tables)| !tables.waiting.is_empty());
        let mut backlogs: BTreeMap<_, _> =
            with_rows.map(|(name, tables)| (name.clone(), tables.backlog())).collect();
        for Unsent { entry: OutboxEntry { namespace, queue, .. }, .. } in state.outbox.values() {
            let name = queue.as_ref().map_or(namespace.clone(), |queue| format!("{namespace}.{queue}"));
            backlogs.entry(name).or_default().outbox += 1;
        }
        let wanted = backlogs.into_iter().filter(|(name, _)| queue.is_none_or(|queue| queue == name));
        Ok(wanted.map(|(queue, backlog)| Backlog { queue, ..backlog }).collect())
    }

    async fn ledger_entry(&self, queue: &str, effect_key: &str) -> Result<Option<LedgerEntry>> {
        Ok(self.tables(queue, |tables| {
            let effect = tables.ledger.get(effect_key)?;
            let claim = effect.claim.map(|(_, expires)| until(expires));
            Some(LedgerEntry { message_id: effect.by.clone(), time: self.clock.at(effect.time), claim })
        }))
    }

    async fn prune(&self, queue: Option<&str>, age: Duration) -> Result<Pruned> {
        let (mut state, mut pruned) = (self.state.lock(), Pruned::default());
        let wanted = state.queues.iter_mut().filter(|(name, _)| queue.is_none_or(|queue| queue == *name));
        wanted.for_each(|(_, tables)| tables.prune(age, &mut pruned));
        Ok(pruned)
    }

    async fn take_outbox(
        &self,
        namespace: &str,
        max_rows: usize,
        max_bytes: usize,
        patience: Duration,
    ) -> Result<Option<(Box<dyn OutboxBatch>, Vec<OutboxRow>)>> {
        let Ok(locked) = self.try_lock(&[Lock::Outbox(namespace.into())], patience) else { return Ok(None) };
        let (state, mut stopped) = (self.state.lock(), HashSet::new());
        let sendable = state.outbox.iter().filter(|(_, unsent)| unsent.entry.namespace == namespace).filter(
            |(_, unsent)| {
                let line = unsent.entry.message.sequence_key.as_ref().map(|key| (&unsent.entry.queue, key));
                let deferred = unsent.deferred_until.is_some_and(|time| time > Instant::now());
                stopped.extend(line.filter(|_| deferred));
                !deferred && line.is_none_or(|line| !stopped.contains(&line))
            },
        );
        let row = |(number, Unsent { entry, failures, .. }): (&u64, &Unsent)| {
            (
                *number,
                OutboxRow { queue: entry.queue.clone(), message: entry.message.clone(), failures: *failures },
            )
        };
        let taken = within(sendable.map(row), max_rows, max_bytes, |(_, row)| &row.message);
        drop(state);
        let (numbers, rows): (Vec<_>, Vec<_>) = taken.into_iter().unzip();
        Ok((!rows.is_empty()).then(|| (Box::new(Turn { locked, numbers }) as _, rows)))
    }

    async fn outbox_changed(&self, seen: u64) -> u64 {
        loop {
            let enqueued = self.enqueued.notified();
            let last = self.state.lock().last_enqueued;
            if last != seen {
                return last;
            }
            enqueued.await;
        }
    }

    fn catalog(&self) -> Option<Arc<dyn Catalog>> {
        Some(self.catalog.clone())
    }
}

impl Transactional for MemoryStore {
    type Connection = MemoryConnection;
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

/// Up to `max_rows` items, ending with the one that passes `max_bytes`.
fn within<T>(
    items: impl Iterator<Item = T>,
    max_rows: usize,
    max_bytes: usize,
    message: impl Fn(&T) -> &Message,
) -> Vec<T> {
    let mut bytes = 0;
    let has_room = |item: &T| {
        let before = bytes;
        bytes += message(item).footprint();
        before <= max_bytes
    };
    items.take(max_rows).take_while(has_room).collect()
}

impl Locked {
    fn ensure_held(&self) -> Result<()> {
        if Instant::now() < self.expires {
            Ok(())
        } else {
            Err(Error::unavailable("the transaction was idle too long"))
        }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        for lock in &self.locks {
            if state.locks.get(lock).is_some_and(|(holder, _)| *holder == self.holder) {
                state.locks.remove(lock);
            }
        }
        self.store.unlocked.notify_waiters();
    }
}

#[derive(Debug)]
struct Open {
    locked: Locked,
    queue: String,
    subjects: Vec<Subject>,
    connection: MemoryConnection,
}

#[async_trait]
impl Transaction for Open {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        &mut self.connection
    }

    fn is_contention(&self, error: &(dyn std::error::Error + 'static)) -> bool {
        error.downcast_ref::<Error>().is_some_and(|error| error.kind() == ErrorKind::Contended)
    }

    async fn commit(self: Box<Self>, changes: Changes) -> Result<()> {
        let Self { locked, queue, subjects, connection } = *self;
        locked.ensure_held()?;
        let (store, time) = (&locked.store, Some(locked.store.clock.at(Instant::now())));
        store.state.lock().effects.extend(connection.0);
        store.tables(&queue, |tables| {
            subjects
                .into_iter()
                .zip(changes.subjects)
                .for_each(|(subject, change)| tables.write(subject, change));
            changes.keys.into_iter().for_each(|key| tables.write_key(key));
            tables
                .decisions
                .extend(changes.decisions.into_iter().map(|decision| Decision { time, ..decision }));
        });
        changes.outbox.into_iter().for_each(|entry| store.enqueue(entry));
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<()> {
        self.locked.ensure_held()
    }
}

#[derive(Debug)]
struct Turn {
    locked: Locked,
    numbers: Vec<u64>,
}

#[async_trait]
impl OutboxBatch for Turn {
    async fn finish(self: Box<Self>, results: &[Relayed]) -> Result<()> {
        self.locked.ensure_held()?;
        let mut state = self.locked.store.state.lock();
        for (number, result) in self.numbers.iter().zip(results) {
            match (result, state.outbox.get_mut(number)) {
                (Relayed::Sent, _) => drop(state.outbox.remove(number)),
                (Relayed::Deferred { wait, .. }, Some(unsent)) => {
                    unsent.failures += 1;
                    unsent.deferred_until = Some(Instant::now() + *wait);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
