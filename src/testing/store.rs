//! The kit's store: onceq's tables in memory, and the handlers' statements in a database of their own.
//! Follow-ups are noted and crashes are staged here, at the commit.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Notify};
use tokio::time::Instant;

use super::Crash;
use super::clock::{Clock, Guard};
use crate::memory::MemoryStore;
use crate::store::{
    Backlog, Catalog, Changes, Decision, Due, Facts, Filter, Hold, Lease, LedgerChange, LedgerEntry,
    OutboxBatch, OutboxEntry, OutboxRow, Pruned, Store, Stored, Subject, Transaction, Uuid,
};
use crate::{Queue, Result};

#[derive(Clone, Debug)]
pub(super) struct KitStore {
    pub(super) tables: MemoryStore,
    pub(super) clock: Clock,
    database: Arc<dyn Store>,
    stage: Arc<Stage>,
}

#[derive(Debug, Default)]
struct Stage {
    plan: Mutex<VecDeque<Crash>>,
    follow_ups: Mutex<Vec<OutboxEntry>>,
    /// Held across the two halves of a commit, and by a crash, which so never comes between them.
    floor: AsyncMutex<()>,
    /// The effects that the crashed worker committed, and did not live to count.
    uncounted: Mutex<u64>,
    crashed: Notify,
}

impl KitStore {
    pub(super) fn new(database: Arc<dyn Store>) -> Self {
        Self { tables: MemoryStore::default(), clock: Clock::default(), database, stage: Arc::default() }
    }

    pub(super) fn writing_to(self, database: Arc<dyn Store>) -> Self {
        Self { database, ..self }
    }

    pub(super) fn plan(&self, moment: Crash) {
        self.stage.plan.lock().push_back(moment);
    }

    /// Returns the first crash that was still to come.
    pub(super) fn cancel_plan(&self) -> Option<Crash> {
        self.stage.plan.lock().drain(..).next()
    }

    pub(super) async fn handler_succeeded(&self) {
        let _floor = self.stage.floor.lock().await;
        self.stage.reach(Crash::BeforeCommit, 0).await;
    }

    /// Waits for a crash, and returns how many applied effects the worker did not count.
    pub(super) async fn crashed(&self) -> u64 {
        self.stage.crashed.notified().await;
        *self.stage.uncounted.lock()
    }

    pub(super) fn take_follow_ups(&self) -> Vec<OutboxEntry> {
        std::mem::take(&mut self.stage.follow_ups.lock())
    }

    pub(super) async fn next_due(&self, queue: &Queue) -> Result<Option<Instant>> {
        let no_lease = Lease { token: Uuid::nil(), duration: Duration::ZERO };
        let due = self.tables.take_due(&queue.address().qualified(), no_lease, 0, 0).await?;
        Ok(due.next.map(|wait| Instant::now() + wait))
    }
}

impl Stage {
    /// If this moment is next in the plan, it never returns: the kit drops the whole worker.
    async fn reach(&self, moment: Crash, uncounted: u64) {
        if self.plan.lock().pop_front_if(|next| *next == moment).is_some() {
            *self.uncounted.lock() = uncounted;
            self.crashed.notify_one();
            std::future::pending().await
        }
    }
}

#[derive(Debug)]
struct Halves {
    tables: Box<dyn Transaction>,
    database: Box<dyn Transaction>,
    stage: Arc<Stage>,
    _real_time: Guard,
}

#[async_trait]
impl Transaction for Halves {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        self.database.connection()
    }

    fn is_contention(&self, error: &(dyn std::error::Error + 'static)) -> bool {
        self.database.is_contention(error)
    }

    async fn commit(self: Box<Self>, changes: Changes) -> Result<()> {
        let Self { tables, database, stage, _real_time } = *self;
        let applied = changes.subjects.iter().filter(|change| change.ledger == LedgerChange::Apply).count();
        let follow_ups = changes.outbox.clone();
        let _floor = stage.floor.lock().await;
        database.commit(Changes::default()).await?;
        tables.commit(changes).await?;
        stage.follow_ups.lock().extend(follow_ups);
        if applied > 0 {
            stage.reach(Crash::AfterCommit, applied as u64).await;
        }
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<()> {
        let Self { tables, database, _real_time, .. } = *self;
        database.rollback().await.and(tables.rollback().await)
    }
}

#[async_trait]
impl Store for KitStore {
    async fn open(
        &self,
        queue: &str,
        subjects: &[Subject],
        patience: Duration,
    ) -> Result<(Box<dyn Transaction>, Vec<Facts>)> {
        let (tables, facts) = self.tables.open(queue, subjects, patience).await?;
        let _real_time = self.clock.hold();
        let (database, _) = self.database.open(queue, &[], patience).await?;
        Ok((Box::new(Halves { tables, database, stage: self.stage.clone(), _real_time }), facts))
    }

    async fn take_due(&self, queue: &str, lease: Lease, max_rows: usize, max_bytes: usize) -> Result<Due> {
        self.tables.take_due(queue, lease, max_rows, max_bytes).await
    }

    async fn renew(&self, queue: &str, holds: &[Hold], duration: Duration) -> Result<Vec<bool>> {
        self.tables.renew(queue, holds, duration).await
    }

    async fn hand_back(&self, queue: &str, rows: &[(Uuid, Uuid)]) -> Result<()> {
        self.tables.hand_back(queue, rows).await
    }

    async fn rows(&self, queue: &str, filter: &Filter) -> Result<Vec<Stored>> {
        self.tables.rows(queue, filter).await
    }

    async fn decisions(&self, queue: &str, id: &str) -> Result<Vec<Decision>> {
        self.tables.decisions(queue, id).await
    }

    async fn backlog(&self, queue: Option<&str>) -> Result<Vec<Backlog>> {
        self.tables.backlog(queue).await
    }

    async fn ledger_entry(&self, queue: &str, effect_key: &str) -> Result<Option<LedgerEntry>> {
        self.tables.ledger_entry(queue, effect_key).await
    }

    async fn prune(&self, queue: Option<&str>, age: Duration) -> Result<Pruned> {
        self.tables.prune(queue, age).await
    }

    async fn take_outbox(
        &self,
        namespace: &str,
        max_rows: usize,
        max_bytes: usize,
        patience: Duration,
    ) -> Result<Option<(Box<dyn OutboxBatch>, Vec<OutboxRow>)>> {
        self.tables.take_outbox(namespace, max_rows, max_bytes, patience).await
    }

    async fn outbox_changed(&self, seen: u64) -> u64 {
        self.tables.outbox_changed(seen).await
    }

    fn catalog(&self) -> Option<Arc<dyn Catalog>> {
        self.tables.catalog()
    }
}
