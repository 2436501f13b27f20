//! A relay's turn, which is a transaction that holds an advisory lock, and the signal that wakes it.

use std::time::Duration;

use async_trait::async_trait;
use onceq_core::store::{OutboxBatch, OutboxRow, Relayed};
use onceq_core::{Error, Result};
use sqlx::postgres::PgListener;
use sqlx::{Executor, PgPool};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::error::{self, SILENCE, bounded};
use super::session::PgSession;
use super::{Postgres, pool};
use crate::common::outbox::{self, Taken};
use crate::common::{Access, Session, params};

const CHANNEL: &str = "onceq_outbox";
/// Of the transactions that commit together only one notifies, and the others may end after it. So each
/// notification is repeated after these pauses.
const ECHOES: [Duration; 3] =
    [Duration::from_millis(5), Duration::from_millis(45), Duration::from_millis(250)];
const RECONNECT: Duration = Duration::from_secs(1);

impl Postgres {
    pub(super) async fn take_turn(
        &self,
        namespace: &str,
        max_rows: usize,
        max_bytes: usize,
        patience: Duration,
    ) -> Result<Option<(Box<dyn OutboxBatch>, Vec<OutboxRow>)>> {
        let Ok(place) = self.0.lender.turns.clone().try_acquire_owned() else { return Ok(None) };
        let mut session = self.session(Access::Write, Some(place), patience).await?;
        let lock = params![self.lock_number(&format!("outbox {namespace}"))];
        let mut batch = None;
        if !session.fetch("SELECT 1 WHERE pg_try_advisory_xact_lock($1)", lock).await?.is_empty() {
            batch = outbox::take(&mut session, namespace, max_rows, max_bytes).await?;
        }
        match batch {
            Some((taken, rows)) => Ok(Some((Box::new(Turn { session, taken }), rows))),
            None => session.commit().await.map(|()| None),
        }
    }

    pub(super) async fn outbox_version(&self, seen: u64) -> u64 {
        let store = &self.0;
        let listening = store.outbox_version.get_or_init(|| {
            let (sender, receiver) = watch::channel(0);
            tokio::spawn(listen(store.pool.clone(), store.schema.clone(), sender));
            receiver
        });
        let changed = listening.clone().wait_for(|version| *version != seen).await.map(|version| *version);
        match changed {
            Ok(version) => version,
            Err(_closed) => std::future::pending().await,
        }
    }
}

#[derive(Debug)]
struct Turn {
    session: PgSession,
    taken: Taken,
}

#[async_trait]
impl OutboxBatch for Turn {
    async fn finish(mut self: Box<Self>, results: &[Relayed]) -> Result<()> {
        self.taken.settle(&mut self.session, results).await?;
        self.session.commit().await
    }
}

/// Runs until the store is closed or dropped.
async fn listen(pool: PgPool, schema: String, version: watch::Sender<u64>) {
    let keep_listening = async {
        loop {
            if let Err(error) = follow(&pool, &schema, &version).await {
                tracing::debug!(%error, "the outbox's listener lost its connection");
            }
            sleep(RECONNECT).await;
        }
    };
    tokio::select! {
        () = keep_listening => {}
        () = version.closed() => {}
        () = pool.close_event() => {}
    }
}

/// Follows notifications on one connection, which takes no place in the user's pool.
async fn follow(pool: &PgPool, schema: &str, version: &watch::Sender<u64>) -> Result<()> {
    let mut listener = bounded(PgListener::connect_with(&pool::sibling(pool, 1))).await?;
    listener.eager_reconnect(false);
    bounded(listener.listen(CHANNEL)).await?;
    let bump = || version.send_modify(|version| *version += 1);
    bump();
    let mut echoes = ECHOES.iter();
    loop {
        let echo = echoes.next();
        let notified = async {
            while let Some(notification) = listener.try_recv().await.map_err(error::classify)? {
                if notification.payload() == schema {
                    return Ok(());
                }
            }
            Err(Error::unavailable("the server closed the connection"))
        };
        match timeout(*echo.unwrap_or(&SILENCE), notified).await {
            Ok(notified) => echoes = notified.map(|()| ECHOES.iter())?,
            Err(_) if echo.is_some() => {}
            Err(_) => bounded(listener.execute("SELECT")).await.map(drop)?,
        }
        bump();
    }
}
