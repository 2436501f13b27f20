//! Reads and decides the records in a store.

use std::collections::HashSet;
use std::sync::Arc;

use super::rule::{self, Choice, Order};
use super::{Decided, PAGE_BYTES, PAGE_ROWS, Page, Record, Select};
use crate::backend::Address;
use crate::consumer::LEASE;
use crate::store::{Change, Changes, Filter, Row, RowChange, State, Store, Stored, Subject};
use crate::{Message, Progress, Result, Verdict};

pub(super) async fn page(
    queue: &Address,
    store: &dyn Store,
    select: &Select,
    after: u64,
    limit: usize,
) -> Result<Page> {
    let limit = limit.min(10 * PAGE_ROWS);
    let rows = read(queue, store, select, after, limit).await?;
    let next = match rows.last() {
        Some(last) if !read(queue, store, select, last.position, 1).await?.is_empty() => Some(last.position),
        _ => None,
    };
    let record = |Stored { row, message, since, .. }| {
        Some(Record::new(queue.queue(), Arc::new(message), row.attempts, row.verdict?, Some(since)))
    };
    Ok(Page { records: rows.into_iter().filter_map(record).collect(), next })
}

/// Goes by position, which a row keeps, so a replayed message that fails again is not met twice.
pub(super) async fn decide(
    queue: &Address,
    store: &dyn Store,
    select: &Select,
    choice: Choice<'_>,
) -> Result<Decided> {
    let (name, mut decided, mut after) = (queue.qualified(), Decided::default(), 0);
    loop {
        let mut rows = read(queue, store, select, after, PAGE_ROWS).await?;
        let Some(last) = rows.last() else { return Ok(decided) };
        after = last.position;
        while !rows.is_empty() {
            let round = take_independent(&mut rows, |row| &row.subject);
            let subjects: Vec<_> = round.iter().map(|row| row.subject.clone()).collect();
            let (transaction, facts) = store.open(&name, &subjects, LEASE).await?;
            let mut changes = Changes::default();
            for (row, facts) in round.iter().zip(&facts) {
                let order = rule::decide(choice, row, facts).unwrap_or_else(|why| {
                    decided.refused.push((row.message.id.clone(), why));
                    None
                });
                changes.subjects.push(order.map_or_else(
                    Change::default,
                    |Order { change, key, decision }| {
                        changes.keys.extend(key);
                        changes.decisions.push(decision);
                        change
                    },
                ));
            }
            let count = changes.decisions.len() as u64;
            transaction.commit(changes).await?;
            decided.count += count;
        }
    }
}

/// Writes records that came from the broker. A copy of one that is already there merges into it.
pub(super) async fn insert(queue: &Address, store: &dyn Store, records: Vec<Record>) -> Result<()> {
    let subject = |record: &Record| Subject::of(&record.message, record.message.identity(), false);
    let mut records: Vec<_> = records.into_iter().map(|record| (subject(&record), record)).collect();
    while !records.is_empty() {
        let (subjects, round): (Vec<_>, Vec<_>) =
            take_independent(&mut records, |(subject, _)| subject).into_iter().unzip();
        let (transaction, facts) = store.open(&queue.qualified(), &subjects, LEASE).await?;
        let put = |(record, facts): (Record, crate::store::Facts)| {
            let Record { message, reason, attempts, error, owner, .. } = record;
            let verdict = Some(Verdict::new(reason, &error, owner.as_deref()));
            let row = Row {
                state: State::Review,
                attempts,
                starts: 0,
                wait: None,
                lease: None,
                place: None,
                verdict,
            };
            let message = Message { progress: Progress::default(), ..Arc::unwrap_or_clone(message) };
            let row =
                if facts.row.is_some() { RowChange::Keep } else { RowChange::Put(row, Some(message.into())) };
            Change { row, ..Change::default() }
        };
        let subjects = round.into_iter().zip(facts).map(put).collect();
        transaction.commit(Changes { subjects, ..Changes::default() }).await?;
    }
    Ok(())
}

async fn read(
    queue: &Address,
    store: &dyn Store,
    select: &Select,
    after: u64,
    max_rows: usize,
) -> Result<Vec<Stored>> {
    let Select { ids, reason, kind } = select.clone();
    if ids.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let ids = ids.unwrap_or_default();
    let filter = Filter { state: State::Review, ids, reason, kind, after, max_rows, max_bytes: PAGE_BYTES };
    store.rows(&queue.qualified(), &filter).await
}

/// Takes those that share no effect and no key, which one transaction can decide from one reading.
fn take_independent<T>(items: &mut Vec<T>, subject: impl Fn(&T) -> &Subject) -> Vec<T> {
    let (mut effects, mut keys) = (HashSet::new(), HashSet::new());
    let is_first = |item: &mut T| {
        let Subject { effect_key, key, .. } = subject(item);
        key.as_ref().is_none_or(|key| keys.insert(key.clone())) && effects.insert(effect_key.clone())
    };
    items.extract_if(.., is_first).collect()
}
