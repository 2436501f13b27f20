//! A relay's turn, which is a row with an expiry so that it holds no lock, and the watch for new entries.

use std::time::Duration;

use async_trait::async_trait;
use onceq_core::store::{OutboxBatch, OutboxRow, Relayed};
use onceq_core::{Error, Result};
use tokio::runtime::Handle;
use uuid::Uuid;

use super::Sqlite;
use crate::common::outbox::{self, SENDABLE, Taken};
use crate::common::{Access, Database, Session, params};

/// The pause between looks, just after this process wrote an entry. It doubles while nothing commits.
const FIRST_LOOK: Duration = Duration::from_millis(1);
/// The longest pause, which is how soon another process's entry is noticed.
const SLOWEST_LOOK: Duration = Duration::from_millis(100);

const TURN_IS_OUT: &str = "SELECT 1 FROM {turns} WHERE namespace = $1 AND expires > {now}";
const END_TURN: &str = "DELETE FROM {turns} WHERE namespace = $1 AND token = $2 RETURNING expires > {now}";

impl Sqlite {
    pub(super) async fn take_turn(
        &self,
        namespace: &str,
        max_rows: usize,
        max_bytes: usize,
        patience: Duration,
    ) -> Result<Option<(Box<dyn OutboxBatch>, Vec<OutboxRow>)>> {
        // An idle relay must not queue for the write lock.
        let worth_it = format!("SELECT 1 WHERE NOT EXISTS ({TURN_IS_OUT}) AND (SELECT 1 {SENDABLE})");
        if self.once(Access::Read, &worth_it, params![namespace, 1u32]).await?.is_empty() {
            return Ok(None);
        }

        let mut session = self.begin(Access::Write).await?;
        let mut batch = None;
        if session.fetch(TURN_IS_OUT, params![namespace]).await?.is_empty()
            && let Some((taken, rows)) = outbox::take(&mut session, namespace, max_rows, max_bytes).await?
        {
            let token = Uuid::new_v4();
            let sql = "REPLACE INTO {turns} (namespace, token, expires) VALUES ($1, $2, {now} + $3)";
            session.fetch(sql, params![namespace, token, patience]).await?;
            let turn =
                Turn { store: self.clone(), namespace: namespace.to_owned(), token, taken, ended: false };
            batch = Some((Box::new(turn) as Box<dyn OutboxBatch>, rows));
        }
        session.commit().await?;
        Ok(batch)
    }

    /// The number is the last position that was committed.
    pub(super) async fn outbox_version(&self, seen: u64) -> u64 {
        let mut enqueued = self.0.enqueued.subscribe();
        let mut pause = FIRST_LOOK;
        loop {
            let sql = "SELECT seq FROM sqlite_sequence WHERE name = '{outbox}'";
            let record = self.once(Access::Read, sql, params![]).await.ok().and_then(|mut found| found.pop());
            if let Some(version) =
                record.and_then(|mut record| record.take().ok()).filter(|&last| last != seen)
            {
                return version;
            }
            pause = match tokio::time::timeout(pause, enqueued.changed()).await {
                Ok(_) => FIRST_LOOK,
                Err(_) => SLOWEST_LOOK.min(pause * 2),
            };
        }
    }
}

#[derive(Debug)]
struct Turn {
    store: Sqlite,
    namespace: String,
    token: Uuid,
    taken: Taken,
    ended: bool,
}

#[async_trait]
impl OutboxBatch for Turn {
    async fn finish(mut self: Box<Self>, results: &[Relayed]) -> Result<()> {
        let mut session = self.store.begin(Access::Write).await?;
        let mut turn = session.fetch(END_TURN, params![&*self.namespace, self.token]).await?;
        if !turn.pop().map_or(Ok(false), |mut turn| turn.take())? {
            return Err(Error::unavailable("the relay's turn at the outbox ran out before it finished"));
        }
        self.taken.settle(&mut session, results).await?;
        session.commit().await?;
        self.ended = true;
        Ok(())
    }
}

impl Drop for Turn {
    /// If this fails, the turn still ends when it expires.
    fn drop(&mut self) {
        if !self.ended
            && let Ok(runtime) = Handle::try_current()
        {
            let (store, params) = (self.store.clone(), params![&*self.namespace, self.token]);
            runtime.spawn(async move { store.once(Access::Write, END_TURN, params).await });
        }
    }
}
