//! A message's transaction. The write lock covers every key and effect, so `open` only has to read.

use std::any::Any;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::Result;
use onceq_core::store::{Changes, Facts, Subject, Transaction};

use super::Sqlite;
use super::session::{self, SqliteSession};
use crate::common::changes::Opened;
use crate::common::facts::{self, Found, ROW};
use crate::common::{self, Access, Database, Param, Session, params};

const LEDGER: &str = "SELECT effect_key, message_id, token, expires - {now} FROM {ledger} WHERE queue = $1 AND effect_key {in $2}";

const LINES: &str = "
    SELECT wanted.value,
           (SELECT next_sequence FROM {keys} WHERE queue = $1 AND sequence_key = wanted.value),
           (SELECT max(rank) FROM {waiting} WHERE queue = $1 AND sequence_key = wanted.value AND rank IS NOT NULL),
           head.identity, head.rank
    FROM json_each($2) AS wanted LEFT JOIN {waiting} AS head ON head.position = (
        SELECT position FROM {waiting} WHERE queue = $1 AND sequence_key = wanted.value AND rank IS NOT NULL
        ORDER BY rank, position LIMIT 1)";

const RECORD: &str = "
    REPLACE INTO {ledger} (queue, effect_key, message_id, token, expires, recorded)
    VALUES ($1, $2, $3, $4, {now} + $5, {now})";

const WAKE: &str = "
    UPDATE {waiting} SET state = 'ready', due = {now}, lease = NULL, wake_at = NULL, deliveries = 0
    WHERE position = (
        SELECT position FROM {waiting} WHERE queue = $1 AND sequence_key = $2 AND rank IS NOT NULL
        ORDER BY rank, position LIMIT 1)
      AND wake_at <= coalesce((SELECT next_sequence FROM {keys} WHERE queue = $1 AND sequence_key = $2), 0)";

impl Sqlite {
    /// There is no server to enforce a patience: the lock goes with the transaction or the process.
    pub(super) async fn open_transaction(
        &self,
        queue: &str,
        subjects: &[Subject],
        _patience: Duration,
    ) -> Result<(Box<dyn Transaction>, Vec<Facts>)> {
        let mut session = self.begin(Access::Write).await?;
        let effects = Param::list(subjects.iter().map(|subject| &*subject.effect_key));
        let identities = Param::list(subjects.iter().map(|subject| subject.identity));
        let rows = format!("SELECT identity, {ROW} FROM {{waiting}} WHERE queue = $1 AND identity {{in $2}}");
        let mut found = Found {
            ledger: session.fetch(LEDGER, params![queue, effects]).await?,
            rows: session.fetch(&rows, params![queue, identities]).await?,
            lines: Vec::new(),
        };
        let keys = facts::keys(subjects);
        if !keys.is_empty() {
            found.lines = session.fetch(LINES, params![queue, Param::list(keys)]).await?;
        }
        let facts = found.into_facts(subjects)?;
        let opened = Opened::new(queue, subjects, &facts);
        Ok((Box::new(SqliteTransaction { session, opened, store: self.clone() }), facts))
    }
}

#[derive(Debug)]
struct SqliteTransaction {
    session: SqliteSession,
    opened: Opened,
    store: Sqlite,
}

impl SqliteTransaction {
    async fn write(self, changes: Changes) -> Result<()> {
        let Self { mut session, opened, store } = self;
        if let SqliteSession::Writing(writing) = &mut session {
            writing.check().await?;
        }
        let writes = opened.write_payloads(&mut session, &changes, false).await?;
        let queue = &*opened.queue;
        for (subject, claim) in writes.recorded {
            let (token, duration) = claim.map(|claim| (claim.token, claim.duration)).unzip();
            session
                .fetch(RECORD, params![queue, &*subject.effect_key, &*subject.id, token, duration])
                .await?;
        }
        for effect_key in writes.freed {
            let sql = "DELETE FROM {ledger} WHERE queue = $1 AND effect_key = $2";
            session.fetch(sql, params![queue, effect_key]).await?;
        }
        for identity in writes.deleted {
            let sql = "DELETE FROM {waiting} WHERE queue = $1 AND identity = $2";
            session.fetch(sql, params![queue, identity]).await?;
        }
        for (key, cursor) in writes.cursors {
            let sql = "INSERT INTO {keys} (queue, sequence_key, next_sequence) {rows}
                       ON CONFLICT DO UPDATE SET next_sequence = excluded.next_sequence";
            session.fetch(sql, params![queue, key, cursor]).await?;
        }
        for key in writes.woken {
            session.fetch(WAKE, params![queue, key]).await?;
        }
        session.commit().await?;
        if !changes.outbox.is_empty() {
            store.0.enqueued.send_replace(());
        }
        Ok(())
    }
}

#[async_trait]
impl Transaction for SqliteTransaction {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        self.session.connection()
    }

    fn is_contention(&self, error: &(dyn std::error::Error + 'static)) -> bool {
        common::is_contention(error, session::reported)
    }

    async fn commit(self: Box<Self>, changes: Changes) -> Result<()> {
        self.opened.check(&changes)?;
        self.write(changes).await.map_err(common::blame_handler)
    }

    async fn rollback(mut self: Box<Self>) -> Result<()> {
        match &mut self.session {
            SqliteSession::Writing(writing) => writing.rollback().await,
            SqliteSession::Reading(_) => Ok(()),
        }
    }
}
