//! Turns records into the engine's facts, rows and messages.

use std::collections::HashMap;

use onceq_core::store::{Facts, Head, Ledger, Line, Place, Row, Subject};
use onceq_core::{Message, Reason, Result, Verdict};
use uuid::Uuid;

use super::Record;

/// The columns that [`row`] reads.
pub(crate) const ROW: &str =
    "state, attempts, starts, due - {now}, lease, rank, wake_at, reason, error, owner";
/// The columns that [`whole`] reads.
pub(super) const WHOLE: &str = "identity, message_id, effect_key, sequence_key, kind, message";

/// What `open` read. Whatever has no record is as [`Facts::default`] has it.
#[derive(Debug, Default)]
pub(crate) struct Found {
    /// Effect key, message id, token, and what is left of the claim.
    pub(crate) ledger: Vec<Record>,
    /// Identity, then [`ROW`].
    pub(crate) rows: Vec<Record>,
    /// Sequence key, cursor, last rank, and the head's identity and rank.
    pub(crate) lines: Vec<Record>,
}

impl Found {
    pub(crate) fn into_facts(self, subjects: &[Subject]) -> Result<Vec<Facts>> {
        let mut ledgers = index::<String, _>(self.ledger, ledger)?;
        let mut rows = index::<Uuid, _>(self.rows, row)?;
        let lines = index::<String, _>(self.lines, line)?;
        let facts = subjects.iter().map(|subject| Facts {
            ledger: ledgers.remove(&subject.effect_key).unwrap_or_default(),
            row: rows.remove(&subject.identity),
            line: subject.key.as_ref().and_then(|key| lines.get(key)).cloned().unwrap_or_default(),
        });
        Ok(facts.collect())
    }
}

/// The subjects' sequence keys, sorted and distinct.
pub(crate) fn keys(subjects: &[Subject]) -> Vec<&str> {
    let mut keys: Vec<_> = subjects.iter().filter_map(|subject| subject.key.as_deref()).collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// Records by their first column.
pub(super) fn index<K: super::value::FromValue + Eq + std::hash::Hash, V>(
    records: Vec<Record>,
    read: impl Fn(&mut Record) -> Result<V>,
) -> Result<HashMap<K, V>> {
    records.into_iter().map(|mut record| Ok((record.take()?, read(&mut record)?))).collect()
}

fn ledger(record: &mut Record) -> Result<Ledger> {
    let by = record.take()?;
    Ok(match record.take()? {
        Some(token) => Ledger::Claimed { token, remaining: record.take()? },
        None => Ledger::Applied { by },
    })
}

fn line(record: &mut Record) -> Result<Line> {
    let (cursor, last_rank) = (record.take()?, record.take::<Option<u64>>()?.unwrap_or(0));
    let head = Option::zip(record.take()?, record.take()?).map(|(identity, rank)| Head { identity, rank });
    Ok(Line { cursor, head, last_rank })
}

pub(super) fn row(record: &mut Record) -> Result<Row> {
    let state = record.take::<String>()?.parse()?;
    let (attempts, starts, wait, lease) = (record.take()?, record.take()?, record.take()?, record.take()?);
    let (rank, wake_at): (Option<u64>, _) = (record.take()?, record.take()?);
    let (name, error): (Option<String>, Option<String>) = (record.take()?, record.take()?);
    let owner = record.take()?;
    let verdict = name.zip(error).map(|(name, error)| Verdict { reason: reason(&name), error, owner });
    Ok(Row { state, attempts, starts, wait, lease, place: rank.map(|rank| Place { rank, wake_at }), verdict })
}

/// A reason that only a newer release knows must not make its row unreadable.
pub(super) fn reason(name: &str) -> Reason {
    name.parse().unwrap_or(Reason::Failed)
}

/// A row's subject and message.
///
/// Bytes that cannot be decoded become the body of a message in an unknown format, which the engine
/// sends to review as undecodable. An error here would stop the whole queue.
pub(super) fn whole(record: &mut Record) -> Result<(Subject, Message)> {
    let subject = Subject {
        identity: record.take()?,
        id: record.take()?,
        effect_key: record.take()?,
        key: record.take()?,
    };
    let (kind, stored): (String, Vec<u8>) = (record.take()?, record.take()?);
    let message = Message::from_stored(stored.clone()).unwrap_or_else(|_| {
        let mut message = Message::bytes(kind, "", &subject.effect_key, stored).with_id(&subject.id);
        message.sequence_key.clone_from(&subject.key);
        message.set_attribute("onceq", "unreadable");
        message
    });
    Ok((subject, message))
}
