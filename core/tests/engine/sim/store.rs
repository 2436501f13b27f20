//! The memory store as one process sees it: across a network, where a call or its reply can be lost.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::store::{
    Backlog, Changes, Decision, Due, Facts, Filter, Hold, Lease, Ledger, LedgerEntry, OutboxBatch, OutboxRow,
    Pruned, Relayed, RowChange, State, Store, Stored, Subject, Transaction, Transactional, Uuid,
};
use onceq_core::{Error, ErrorKind, Result};

use super::history::What;
use super::plan::{Fault, Sabotage};
use super::world::{Node, index};

#[derive(Clone, Debug)]
pub(super) struct Database(pub(super) Arc<Node>);

impl Database {
    /// Either fault fails the call: the first before it has taken effect, and the second after.
    async fn call<T>(&self, [before, after]: [Fault; 2], call: impl Future<Output = Result<T>>) -> Result<T> {
        self.0.reach(Fault::StoreOutage).await?;
        self.0.fail_on(before)?;
        let result = call.await;
        self.0.step().await;
        self.0.fail_on(after).and(result)
    }

    fn session<T: Send>(&self, inner: T) -> Session<T> {
        Session { database: self.clone(), inner: Some(inner) }
    }

    fn sabotage_facts(&self, facts: &mut Facts) {
        match self.0.world.plan.sabotage {
            Some(Sabotage::ForgetTheLedger) => facts.ledger = Ledger::Free,
            Some(Sabotage::HideTheLine) => facts.line.head = None,
            Some(Sabotage::HideTombstones) => drop(facts.row.take_if(|row| row.state == State::Discarded)),
            _ => {}
        }
    }

    fn sabotage_changes(&self, changes: &mut Changes) {
        for change in &mut changes.subjects {
            let RowChange::Put(row, _) = &mut change.row else { continue };
            match self.0.world.plan.sabotage {
                Some(Sabotage::CutWaitsShort) if row.state == State::Retry => row.wait = Some(Duration::ZERO),
                Some(Sabotage::ForgetStarts) if self.0.world.chance(0.5) => row.starts = row.starts.min(2),
                Some(Sabotage::InflateStarts) if row.state == State::Isolated => row.starts += 5,
                _ => {}
            }
        }
        changes.keys.iter_mut().for_each(|key| key.wake &= !self.0.sabotages(Sabotage::NeverWake));
    }
}

const ANY_CALL: [Fault; 2] = [Fault::FailedStoreCall; 2];
const COMMIT: [Fault; 2] = [Fault::FailedCommit, Fault::LostCommitReply];

impl Transactional for Database {
    type Connection = Connection;
}

/// What handlers have done in one transaction.
#[derive(Debug, Default)]
pub(super) struct Connection {
    pub(super) applied: Vec<usize>,
    pub(super) spoilt: bool,
}

#[async_trait]
impl Store for Database {
    async fn open(
        &self,
        queue: &str,
        subjects: &[Subject],
        patience: Duration,
    ) -> Result<(Box<dyn Transaction>, Vec<Facts>)> {
        let repeats =
            |at: usize| subjects[..at].iter().any(|other| other.effect_key == subjects[at].effect_key);
        if (0..subjects.len()).any(repeats) {
            self.0.log(None, What::Broke("a transaction names an effect twice".into()));
        }
        self.call([Fault::FailedOpen; 2], async {
            let (inner, mut facts) = self.0.world.store.open(queue, subjects, patience).await?;
            facts.iter_mut().for_each(|facts| self.sabotage_facts(facts));
            let messages = subjects.iter().map(|subject| index(&subject.id)).collect();
            Ok((
                Box::new(Open { session: self.session(inner), messages, connection: Connection::default() })
                    as _,
                facts,
            ))
        })
        .await
    }

    async fn take_due(&self, queue: &str, lease: Lease, max_rows: usize, max_bytes: usize) -> Result<Due> {
        self.call(ANY_CALL, self.0.world.store.take_due(queue, lease, max_rows, max_bytes)).await
    }

    async fn renew(&self, queue: &str, holds: &[Hold], duration: Duration) -> Result<Vec<bool>> {
        self.call(ANY_CALL, self.0.world.store.renew(queue, holds, duration)).await
    }

    async fn hand_back(&self, queue: &str, rows: &[(Uuid, Uuid)]) -> Result<()> {
        self.call(ANY_CALL, self.0.world.store.hand_back(queue, rows)).await
    }

    async fn rows(&self, queue: &str, filter: &Filter) -> Result<Vec<Stored>> {
        self.call(ANY_CALL, self.0.world.store.rows(queue, filter)).await
    }

    async fn decisions(&self, queue: &str, id: &str) -> Result<Vec<Decision>> {
        self.call(ANY_CALL, self.0.world.store.decisions(queue, id)).await
    }

    async fn backlog(&self, queue: Option<&str>) -> Result<Vec<Backlog>> {
        self.call(ANY_CALL, self.0.world.store.backlog(queue)).await
    }

    async fn ledger_entry(&self, queue: &str, effect_key: &str) -> Result<Option<LedgerEntry>> {
        self.call(ANY_CALL, self.0.world.store.ledger_entry(queue, effect_key)).await
    }

    async fn prune(&self, queue: Option<&str>, age: Duration) -> Result<Pruned> {
        self.call(ANY_CALL, self.0.world.store.prune(queue, age)).await
    }

    async fn take_outbox(
        &self,
        namespace: &str,
        max_rows: usize,
        max_bytes: usize,
        patience: Duration,
    ) -> Result<Option<(Box<dyn OutboxBatch>, Vec<OutboxRow>)>> {
        self.call(ANY_CALL, async {
            let taken = self.0.world.store.take_outbox(namespace, max_rows, max_bytes, patience).await?;
            Ok(taken.map(|(batch, mut rows)| {
                if self.0.sabotages(Sabotage::ReverseTheOutbox) {
                    rows.reverse();
                }
                (Box::new(self.session(batch)) as _, rows)
            }))
        })
        .await
    }

    async fn outbox_changed(&self, seen: u64) -> u64 {
        self.0.world.store.outbox_changed(seen).await
    }
}

/// Something that holds locks. If its process vanishes, it goes on holding them.
#[derive(Debug)]
struct Session<T: Send + 'static> {
    database: Database,
    inner: Option<T>,
}

impl<T: Send> Drop for Session<T> {
    fn drop(&mut self) {
        let node = &self.database.0;
        if node.vanishes && node.dead.is_cancelled() {
            node.abandon(self.inner.take());
        }
    }
}

#[async_trait]
impl OutboxBatch for Session<Box<dyn OutboxBatch>> {
    async fn finish(mut self: Box<Self>, results: &[Relayed]) -> Result<()> {
        let database = self.database.clone();
        database.call(COMMIT, async { self.inner.take().unwrap().finish(results).await }).await
    }
}

#[derive(Debug)]
struct Open {
    session: Session<Box<dyn Transaction>>,
    messages: Vec<usize>,
    connection: Connection,
}

impl Open {
    /// What these changes will add to the history, if they commit.
    fn events(&self, changes: &Changes) -> Vec<(usize, What)> {
        let mut events: Vec<_> =
            self.connection.applied.iter().map(|&message| (message, What::Applied)).collect();
        for (&message, change) in self.messages.iter().zip(&changes.subjects) {
            let what = match &change.row {
                RowChange::Keep => continue,
                RowChange::Delete => What::Row(None),
                RowChange::Put(row, _) => match (row.state, &row.verdict) {
                    (State::Review, Some(verdict)) => {
                        What::Reviewed { reason: verdict.reason, attempts: row.attempts }
                    }
                    (State::Isolated, _) if row.lease.is_some() => What::Charged,
                    (state, _) => What::Row(Some(state)),
                },
            };
            events.push((message, what));
        }
        for Decision { id, action, skipped_gap, .. } in &changes.decisions {
            events.push((index(id), What::Decided { action: *action, skipped_gap: *skipped_gap }));
        }
        events
    }
}

#[async_trait]
impl Transaction for Open {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        &mut self.connection
    }

    fn is_contention(&self, error: &(dyn std::error::Error + 'static)) -> bool {
        self.session.inner.as_ref().unwrap().is_contention(error)
    }

    async fn commit(mut self: Box<Self>, mut changes: Changes) -> Result<()> {
        let database = self.session.database.clone();
        let (node, events) = (&database.0, self.events(&changes));
        database.sabotage_changes(&mut changes);
        let commit = async {
            if node.strikes(Fault::Deadlock) {
                return Err(Error::new(ErrorKind::Contended, "a serialisation failure"));
            } else if self.connection.spoilt {
                return Err(Error::new(ErrorKind::Aborted, "a statement had failed"));
            }
            self.session.inner.take().unwrap().commit(changes).await?;
            events.into_iter().for_each(|(message, what)| node.log(message, what));
            Ok(())
        };
        database.call(COMMIT, commit).await
    }

    async fn rollback(mut self: Box<Self>) -> Result<()> {
        let database = self.session.database.clone();
        database.call(ANY_CALL, async { self.session.inner.take().unwrap().rollback().await }).await
    }
}
