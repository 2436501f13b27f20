//! The one connection that writes, and the queue of this process's callers for it.
//!
//! Its hooks make a handler's own `COMMIT` fail, notice a `ROLLBACK`, and stop an abandoned statement.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use onceq_core::{Error, ErrorKind, Result};
use sqlx::sqlite::SqliteTransactionManager as Manager;
use sqlx::{Connection, Executor, SqlStr, SqliteConnection, SqlitePool};
use sqlx_core::transaction::TransactionManager;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::session::classify;
use crate::common::{aborted, closed};

/// How long one writer may keep the others waiting.
pub(super) const BUSY: Duration = Duration::from_secs(5);
/// Steps of SQLite's virtual machine between two looks at [`Flags::interrupted`].
const STEPS: i32 = 10_000;

#[derive(Debug)]
pub(super) struct Writer {
    pool: SqlitePool,
    /// Empty while a transaction has the connection, and after one that could not be rolled back.
    slot: Arc<Mutex<Option<Hooked>>>,
    /// Counts the times that the slot changed hands.
    turns: AtomicU64,
}

#[derive(Debug)]
struct Hooked {
    connection: SqliteConnection,
    flags: Arc<Flags>,
}

#[derive(Debug, Default)]
struct Flags {
    may_commit: AtomicBool,
    rolled_back: AtomicBool,
    interrupted: AtomicBool,
}

impl Writer {
    pub(super) fn new(pool: SqlitePool) -> Self {
        Self { pool, slot: Arc::default(), turns: AtomicU64::new(0) }
    }

    /// Waits for the write lock for as long as the queue for it moves.
    pub(super) async fn begin(&self) -> Result<Writing> {
        let mut lock = std::pin::pin!(self.slot.clone().lock_owned());
        let mut slot = loop {
            let turns = self.turns.load(SeqCst);
            match tokio::time::timeout(BUSY, &mut lock).await {
                Ok(slot) => break slot,
                Err(_) if self.turns.load(SeqCst) != turns => {}
                Err(_) => {
                    let message =
                        "the store is contended: SQLite has one writer, and a transaction kept it for 5 s";
                    return Err(Error::new(ErrorKind::Contended, message));
                }
            }
        };
        self.turns.fetch_add(1, SeqCst);
        if self.pool.is_closed() {
            return Err(closed());
        }
        let hooked = match slot.take() {
            Some(hooked) => hooked,
            None => self.connect().await.map_err(classify)?,
        };
        hooked.flags.may_commit.store(false, SeqCst);
        hooked.flags.rolled_back.store(false, SeqCst);
        let mut writing = Writing(Some((hooked, slot)));
        let begin = Some(SqlStr::from_static("BEGIN IMMEDIATE"));
        Manager::begin(writing.connection(), begin).await.map_err(classify)?;
        Ok(writing)
    }

    /// The connection is set up as the pool's others are, and never returns to it with these hooks.
    async fn connect(&self) -> sqlx::Result<Hooked> {
        let mut connection = self.pool.acquire().await?.detach();
        connection.execute("PRAGMA synchronous = FULL").await?;
        let flags = Arc::<Flags>::default();
        let (commit, rollback, progress) = (flags.clone(), flags.clone(), flags.clone());
        let mut handle = connection.lock_handle().await?;
        handle.set_commit_hook(move || commit.may_commit.load(SeqCst));
        handle.set_rollback_hook(move || rollback.rolled_back.store(true, SeqCst));
        handle.set_progress_handler(STEPS, move || !progress.interrupted.load(SeqCst));
        drop(handle);
        Ok(Hooked { connection, flags })
    }

    pub(super) async fn close(&self) {
        if let Some(hooked) = self.slot.lock().await.take() {
            // Nothing is left to write, so an error here loses nothing.
            let _ = hooked.connection.close().await;
        }
    }
}

/// A transaction with the write lock. Dropped, it rolls back.
#[derive(Debug)]
pub(crate) struct Writing(Option<(Hooked, OwnedMutexGuard<Option<Hooked>>)>);

impl Writing {
    fn hooked(&mut self) -> &mut Hooked {
        &mut self.0.as_mut().expect("a transaction is not used after it has ended").0
    }

    pub(super) fn connection(&mut self) -> &mut SqliteConnection {
        &mut self.hooked().connection
    }

    /// Waits for whatever a handler left running, and fails if the transaction did not outlive that.
    pub(super) async fn check(&mut self) -> Result<()> {
        let Hooked { connection, flags } = self.hooked();
        connection.ping().await.map_err(classify)?;
        if flags.rolled_back.load(SeqCst) { Err(aborted()) } else { Ok(()) }
    }

    pub(super) async fn commit(mut self) -> Result<()> {
        let Hooked { connection, flags } = self.hooked();
        flags.may_commit.store(true, SeqCst);
        // There is more than one level if a handler leaked a savepoint.
        while Manager::get_transaction_depth(connection) > 0 {
            Manager::commit(connection).await.map_err(classify)?;
        }
        if let Some((hooked, mut slot)) = self.0.take() {
            *slot = Some(hooked);
        }
        Ok(())
    }

    /// The future owns the connection: if it is dropped, the connection is closed.
    pub(super) fn rollback(&mut self) -> impl Future<Output = Result<()>> + use<> {
        let held = self.0.take().inspect(|(hooked, _)| hooked.flags.interrupted.store(true, SeqCst));
        async move {
            let Some((mut hooked, mut slot)) = held else { return Ok(()) };
            hooked.connection.ping().await.map_err(classify)?;
            hooked.flags.interrupted.store(false, SeqCst);
            // This fails if no transaction is left. sqlx then only has its count to set right.
            let _ = hooked.connection.execute("ROLLBACK").await;
            Manager::rollback(&mut hooked.connection).await.map_err(classify)?;
            *slot = Some(hooked);
            Ok(())
        }
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if self.0.is_some() {
            let rollback = self.rollback();
            if let Ok(runtime) = Handle::try_current() {
                runtime.spawn(rollback);
            }
        }
    }
}
