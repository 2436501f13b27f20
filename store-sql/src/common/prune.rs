//! Deletes what is old. The ledger has no index on time, so each table is walked once along an index
//! that it has anyway, a page to a transaction.

use std::time::Duration;

use onceq_core::Result;
use onceq_core::store::Pruned;

use super::reports::BY_STATE;
use super::{Access, Database, Param, Session, params};

/// Few enough rows that a worker never waits long for one of them.
const PAGE: u64 = 2000;

struct Walk {
    table: &'static str,
    /// What a statement must say to use the index.
    index: &'static str,
    /// The rows of a queue that the walk visits.
    visited: &'static str,
    /// The column that orders them.
    order: &'static str,
    /// Which of them go. `$4` is the age.
    expired: &'static str,
}

const LEDGER: Walk = Walk {
    table: "{ledger}",
    index: "true",
    visited: "true",
    order: "effect_key",
    expired: "token IS NULL AND recorded <= {now} - $4 * {microsecond}",
};

const TOMBSTONES: Walk = Walk {
    table: "{waiting}",
    index: BY_STATE,
    visited: "state = 'discarded'",
    order: "position",
    expired: "since <= {now} - $4 * {microsecond}",
};

const KEYS: Walk = Walk {
    table: "{keys}",
    index: "true",
    visited: "true",
    order: "sequence_key",
    expired: "next_sequence IS NULL AND (
        SELECT rank FROM {waiting} AS line
        WHERE line.queue = walked.queue AND line.sequence_key = walked.sequence_key AND rank IS NOT NULL
        ORDER BY rank LIMIT 1) IS NULL",
};

pub(crate) async fn prune(database: &impl Database, queue: Option<&str>, age: Duration) -> Result<Pruned> {
    let ledger = LEDGER.run::<String>(database, queue, age).await?;
    let tombstones = TOMBSTONES.run::<u64>(database, queue, age).await?;
    KEYS.run::<String>(database, queue, age).await?;
    Ok(Pruned { ledger, tombstones })
}

trait Place: super::value::FromValue + Into<Param> + Clone + Default + Send {}
impl Place for String {}
impl Place for u64 {}

impl Walk {
    async fn run<P: Place>(
        &self,
        database: &impl Database,
        only: Option<&str>,
        age: Duration,
    ) -> Result<u64> {
        if let Some(queue) = only {
            return self.run_queue::<P>(database, queue, age).await;
        }
        let Self { table, index, .. } = self;
        let next = format!("SELECT queue FROM {table} WHERE {index} AND queue > $1 ORDER BY queue LIMIT 1");
        let (mut queue, mut deleted) = (String::new(), 0);
        while let Some(mut record) = database.once(Access::Read, &next, params![queue]).await?.pop() {
            queue = record.take()?;
            deleted += self.run_queue::<P>(database, &queue, age).await?;
        }
        Ok(deleted)
    }

    async fn run_queue<P: Place>(&self, database: &impl Database, queue: &str, age: Duration) -> Result<u64> {
        let Self { table, index, visited, order, expired } = self;
        let rest =
            format!("FROM {table} AS walked WHERE queue = $1 AND {index} AND {visited} AND {order} >= $2");
        let page = format!(
            "SELECT count(*), max({order}) FROM (SELECT {order} {rest} ORDER BY {order} LIMIT {PAGE}) AS page"
        );
        let delete = format!(
            "DELETE FROM {table} WHERE {{unlocked}} {rest} AND {order} <= $3 AND {expired} ORDER BY {order} {{end}}
             RETURNING 1"
        );
        let (mut first, mut deleted) = (P::default(), 0);
        loop {
            let mut session = database.begin(Access::Write).await?;
            let mut visited = 0;
            for mut record in session.fetch(&page, vec![queue.into(), first.clone().into()]).await? {
                visited = record.take()?;
                if let Some(last) = record.take::<Option<P>>()? {
                    let params = vec![queue.into(), first.into(), last.clone().into(), age.into()];
                    deleted += session.fetch(&delete, params).await?.len() as u64;
                    first = last;
                }
            }
            session.commit().await?;
            if visited < PAGE {
                return Ok(deleted);
            }
        }
    }
}
