//! Writes, reads and settles outbox rows. How a relay gets its turn is up to each database.

use std::collections::BTreeMap;
use std::time::Duration;

use onceq_core::store::{OutboxEntry, OutboxRow, Relayed};
use onceq_core::{Error, Message, Result};

use super::{Param, Session, fitting, params};

/// A newer release may be able to read the row, so it is offered again.
const UNREADABLE_WAIT: Duration = Duration::from_secs(60);

pub(crate) const INSERT: &str = "INSERT INTO {outbox} (namespace, queue, sequence_key, message) {rows}";

/// The first `$2` rows of namespace `$1` that may be sent.
pub(crate) const SENDABLE: &str = "
    FROM {outbox} AS entry
    WHERE namespace = $1 AND coalesce(deferred_until <= {now}, true) AND (sequence_key IS NULL OR (
        SELECT 1 FROM {outbox} AS ahead
        WHERE ahead.namespace = entry.namespace AND ahead.sequence_key = entry.sequence_key
          AND ahead.deferred_until > {now} AND ahead.position < entry.position
          AND ahead.queue IS NOT DISTINCT FROM entry.queue
        ORDER BY ahead.deferred_until LIMIT 1) IS NULL)
    ORDER BY position LIMIT $2";

pub(crate) fn columns(entry: &OutboxEntry) -> Vec<Param> {
    let key = Param::prose(entry.message.sequence_key.as_deref());
    params![&*entry.namespace, entry.queue.as_deref(), key, entry.message.to_stored()]
}

/// The rows that a relay has taken.
#[derive(Debug)]
pub(crate) struct Taken {
    namespace: String,
    positions: Vec<u64>,
}

/// Reads a batch, if there is one. A row that cannot be decoded is deferred, so it holds up only its key.
pub(crate) async fn take(
    session: &mut impl Session,
    namespace: &str,
    max_rows: usize,
    max_bytes: usize,
) -> Result<Option<(Taken, Vec<OutboxRow>)>> {
    loop {
        let sizes = session
            .fetch(&format!("SELECT length(message) {SENDABLE}"), params![namespace, max_rows])
            .await?;
        if sizes.is_empty() {
            return Ok(None);
        }
        let sql = format!("SELECT position, queue, failures, message {SENDABLE}");
        let mut taken = Taken { namespace: namespace.to_owned(), positions: Vec::new() };
        let (mut rows, mut results) = (Vec::new(), Vec::new());
        for mut record in session.fetch(&sql, params![namespace, fitting(&sizes, max_bytes)?]).await? {
            taken.positions.push(record.take()?);
            let (queue, failures) = (record.take()?, record.take()?);
            results.push(match Message::from_stored(record.take()?) {
                Ok(message) => {
                    rows.push(OutboxRow { queue, message, failures });
                    Relayed::Kept
                }
                Err(error) => {
                    tracing::error!(namespace, %error, "an outbox row cannot be read: mend or delete it");
                    Relayed::Deferred { wait: UNREADABLE_WAIT, error: error.to_string() }
                }
            });
        }
        if rows.len() == results.len() {
            return Ok((!rows.is_empty()).then_some((taken, rows)));
        }
        taken.settle(session, &results).await?;
    }
}

impl Taken {
    pub(crate) async fn settle(&self, session: &mut impl Session, results: &[Relayed]) -> Result<()> {
        if results.len() != self.positions.len() {
            return Err(Error::invalid("an outbox batch needs one result for each row"));
        }
        let (mut sent, mut deferred) = (Vec::new(), BTreeMap::<_, Vec<u64>>::new());
        for (&position, result) in self.positions.iter().zip(results) {
            match result {
                Relayed::Sent => sent.push(position),
                Relayed::Kept => {}
                Relayed::Deferred { wait, error } => {
                    deferred.entry((*wait, &**error)).or_default().push(position)
                }
            }
        }
        if !sent.is_empty() {
            let sql = "DELETE FROM {outbox} WHERE namespace = $1 AND position {in $2}";
            session.fetch(sql, params![&*self.namespace, Param::list(sent)]).await?;
        }
        for ((wait, error), positions) in deferred {
            let sql = "UPDATE {outbox}
                       SET failures = failures + 1, deferred_until = {now} + $3 * {microsecond}, error = $4
                       WHERE namespace = $1 AND position {in $2}";
            session
                .fetch(sql, params![&*self.namespace, Param::list(positions), wait, Param::prose(error)])
                .await?;
        }
        Ok(())
    }
}
