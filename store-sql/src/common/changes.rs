//! Works out the least that a commit must write, and writes the part that carries messages.

use onceq_core::store::{Changes, Decision, Facts, Lease, Ledger, LedgerChange, Row, RowChange, Subject};
use onceq_core::{Error, Message, Result};
use uuid::Uuid;

use super::{Param, Session, outbox, params};

/// What a transaction remembers from `open`.
#[derive(Debug)]
pub(crate) struct Opened {
    pub(crate) queue: String,
    seen: Vec<Seen>,
}

#[derive(Debug)]
struct Seen {
    subject: Subject,
    free: bool,
    has_row: bool,
    has_line: bool,
}

/// The writes of one commit.
#[derive(Debug, Default)]
pub(crate) struct Writes<'a> {
    /// Ledger rows to make or replace: applied, or else claimed.
    pub(crate) recorded: Vec<(&'a Subject, Option<Lease>)>,
    /// Effects whose ledger rows go.
    pub(crate) freed: Vec<&'a str>,
    /// Waiting rows that go.
    pub(crate) deleted: Vec<Uuid>,
    pub(crate) cursors: Vec<(&'a str, u64)>,
    /// Keys whose head may wake.
    pub(crate) woken: Vec<&'a str>,
}

impl Opened {
    pub(crate) fn new(queue: &str, subjects: &[Subject], facts: &[Facts]) -> Self {
        let seen = subjects.iter().zip(facts).map(|(subject, facts)| Seen {
            subject: subject.clone(),
            free: facts.ledger == Ledger::Free,
            has_row: facts.row.is_some(),
            has_line: facts.line.head.is_some(),
        });
        Self { queue: queue.to_owned(), seen: seen.collect() }
    }

    pub(crate) fn check(&self, changes: &Changes) -> Result<()> {
        let mut pairs = self.seen.iter().zip(&changes.subjects);
        if changes.subjects.len() != self.seen.len() {
            Err(Error::invalid("a commit needs one change for each subject"))
        } else if pairs.any(|(seen, change)| !seen.has_row && matches!(change.row, RowChange::Put(_, None))) {
            Err(Error::invalid("a new waiting row needs its message"))
        } else {
            Ok(())
        }
    }

    /// Writes the rows, follow-ups and decisions, and returns what is left to write after them.
    /// `reserved` says that `open` recorded each free effect as applied.
    pub(crate) async fn write_payloads<'a>(
        &'a self,
        session: &mut impl Session,
        changes: &'a Changes,
        reserved: bool,
    ) -> Result<Writes<'a>> {
        let mut writes = Writes::default();
        let (mut puts, mut lines) = (Vec::new(), Vec::new());
        for (seen, change) in self.seen.iter().zip(&changes.subjects) {
            let subject = &seen.subject;
            match (change.ledger, seen.free) {
                (LedgerChange::Apply, true) if reserved => {}
                (LedgerChange::Apply, _) => writes.recorded.push((subject, None)),
                (LedgerChange::Claim(lease), _) => writes.recorded.push((subject, Some(lease))),
                (LedgerChange::Keep | LedgerChange::Clear, true) if !reserved => {}
                (LedgerChange::Keep, false) => {}
                (LedgerChange::Keep | LedgerChange::Clear, _) => writes.freed.push(&subject.effect_key),
            }
            match &change.row {
                RowChange::Put(row, message) => puts.push(self.put(subject, row, message.as_deref())),
                RowChange::Delete if seen.has_row => writes.deleted.push(subject.identity),
                RowChange::Delete | RowChange::Keep => {}
            }
            if seen.has_line || matches!(change.row, RowChange::Put(..)) {
                lines.extend(subject.key.as_deref());
            }
        }
        lines.sort_unstable();
        for change in &changes.keys {
            let key = change.key.as_str();
            writes.cursors.extend(change.cursor.map(|cursor| (key, cursor)));
            writes.woken.extend((change.wake && lines.binary_search(&key).is_ok()).then_some(key));
        }

        if !(puts.is_empty() && changes.outbox.is_empty() && changes.decisions.is_empty()) {
            session.insert(include_str!("put.sql"), puts).await?;
            session.insert(outbox::INSERT, changes.outbox.iter().map(outbox::columns).collect()).await?;
            session
                .insert(DECIDE, changes.decisions.iter().map(|made| self.decision(made)).collect())
                .await?;
        }
        Ok(writes)
    }

    fn put(&self, subject: &Subject, row: &Row, message: Option<&Message>) -> Vec<Param> {
        let verdict = row.verdict.as_ref();
        params![
            &*self.queue,
            subject.identity,
            &*subject.id,
            &*subject.effect_key,
            subject.key.as_deref(),
            row.state.as_str(),
            row.attempts,
            row.starts,
            row.wait,
            row.lease,
            row.place.map(|place| place.rank),
            row.place.and_then(|place| place.wake_at),
            verdict.map(|verdict| verdict.reason.as_str()),
            Param::prose(verdict.map(|verdict| &*verdict.error)),
            Param::prose(verdict.and_then(|verdict| verdict.owner.as_deref())),
            Param::prose(message.map_or("", |message| &message.kind)),
            message.map(Message::to_stored).unwrap_or_default(),
        ]
    }

    fn decision(&self, decision: &Decision) -> Vec<Param> {
        params![
            &*self.queue,
            &*decision.id,
            decision.action.as_str(),
            decision.reason.as_str(),
            decision.skipped_gap,
            Param::prose(decision.note.as_deref()),
            decision.replaced_body.clone(),
        ]
    }
}

const DECIDE: &str = "
    WITH made (queue, message_id, action, reason, skipped_gap, note, replaced_body) AS ({rows})
    INSERT INTO {decisions} (queue, message_id, action, reason, skipped_gap, note, replaced_body, decided)
    SELECT queue, message_id, action, reason, skipped_gap = 1, note, replaced_body, {now} FROM made";
