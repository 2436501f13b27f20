//! The store on SQLite: opening, migrating, and keeping readers clear of the one writer.

mod outbox;
mod session;
mod transaction;
mod writer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::backend::redact;
use onceq_core::store::{Due, Hold, Lease, OutboxEntry};
use onceq_core::{Error, ErrorKind, Result};
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Executor, SqliteConnection, SqlitePool};
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use self::session::{SqliteSession, classify};
use self::writer::{BUSY, Writer};
use crate::common::migrate::{Migrate, migrate};
use crate::common::{self, Access, Database, Session, leases, params};

/// How long `renew` waits for its write before it answers from a read.
const RENEW_WAIT: Duration = Duration::from_millis(200);
/// How long a starting process keeps trying while others set the file up.
const SETUP: Duration = Duration::from_secs(30);

/// A store in a SQLite file, in tables whose names begin with `onceq_`. Clones share their connections.
///
/// SQLite has one writer, so transactional handlers run one at a time.
///
/// ```
/// # #[tokio::main] async fn main() -> onceq_core::Result<()> {
/// let store = onceq_sql::Sqlite::connect("sqlite::memory:").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Sqlite(Arc<Inner>);

struct Inner {
    pool: SqlitePool,
    writer: Writer,
    /// Signals that this process wrote an outbox entry, which may not be committed yet.
    enqueued: watch::Sender<()>,
    _scratch: Option<TempDir>,
}

impl Sqlite {
    /// Opens `sqlite://path` or `sqlite:path` in WAL mode, and creates or upgrades the file and the tables.
    ///
    /// `sqlite::memory:` is a private database that lasts as long as the store. It is kept in a temporary
    /// file, because SQLite cannot read a database in memory while it is being written.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::open_url(url).await.map_err(|error| error.context(redact(url)))
    }

    /// Uses your pool as it is set up, and creates or upgrades the tables. The store takes one connection
    /// out of the pool for its writes, and the pool opens another in its place.
    pub async fn from_pool(pool: SqlitePool) -> Result<Self> {
        Self::new(pool, None).await
    }

    /// The pool, for your own statements.
    pub fn pool(&self) -> &SqlitePool {
        &self.0.pool
    }

    /// Closes the pool, once the connections in use have come back.
    pub async fn close(&self) {
        self.0.pool.close().await;
        self.0.writer.close().await;
    }

    /// Writes an outbox entry in the transaction that `connection` is in.
    pub async fn enqueue(&self, connection: &mut SqliteConnection, entry: OutboxEntry) -> Result<()> {
        session::run(connection, common::outbox::INSERT, common::outbox::columns(&entry)).await?;
        self.0.enqueued.send_replace(());
        Ok(())
    }

    async fn open_url(url: &str) -> Result<Self> {
        let path = url.strip_prefix("sqlite://").or_else(|| url.strip_prefix("sqlite:")).unwrap_or_default();
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        if path.is_empty() {
            return Err(Error::invalid("a SQLite URL is sqlite://PATH, sqlite:PATH or sqlite::memory:"));
        }
        let mut options = url.parse::<SqliteConnectOptions>().map_err(classify)?;
        let mut scratch = None;
        if path == ":memory:" || query.split('&').any(|option| option == "mode=memory") {
            let directory = TempDir::with_prefix("onceq-")
                .map_err(|cause| Error::unavailable("cannot make a temporary directory").caused_by(cause))?;
            options = SqliteConnectOptions::new().filename(scratch.insert(directory).path().join("store"));
        }
        let options = options.create_if_missing(true).synchronous(SqliteSynchronous::Full).busy_timeout(BUSY);
        let pool = SqlitePoolOptions::new().test_before_acquire(false).connect_lazy_with(options);
        while_busy(|| async { pool.execute("PRAGMA journal_mode = WAL").await.map(drop).map_err(classify) })
            .await?;
        Self::new(pool, scratch).await
    }

    async fn new(pool: SqlitePool, scratch: Option<TempDir>) -> Result<Self> {
        let (writer, enqueued) = (Writer::new(pool.clone()), watch::Sender::new(()));
        let store = Self(Arc::new(Inner { pool, writer, enqueued, _scratch: scratch }));
        while_busy(|| migrate(&store)).await?;
        if !store.is_installed(&mut store.begin(Access::Read).await?).await? {
            return Err(Error::invalid("each connection of this pool has a database of its own: use a file"));
        }
        Ok(store)
    }

    /// Looks first, so that an idle consumer does not queue for the write lock.
    async fn lease_due(&self, queue: &str, lease: Lease, max_rows: usize, max_bytes: usize) -> Result<Due> {
        let next = leases::next_due(&mut self.begin(Access::Read).await?, queue, Vec::new()).await?;
        if next != Some(Duration::ZERO) {
            return Ok(Due { rows: Vec::new(), next });
        }
        leases::take_due(self, queue, lease, max_rows, max_bytes).await
    }

    /// On a busy database the write lock is never free, so the renewal keeps its place in the queue for
    /// it even after the caller has been answered.
    async fn renew_holds(&self, queue: &str, holds: &[Hold], duration: Duration) -> Result<Vec<bool>> {
        let (store, name, wanted) = (self.clone(), queue.to_owned(), holds.to_vec());
        let renewal = tokio::spawn(async move { leases::renew(&store, &name, &wanted, duration).await });
        match timeout(RENEW_WAIT, renewal).await {
            Ok(Ok(held)) if !is_busy(&held) => held,
            _ => leases::check(self.begin(Access::Read).await?, queue, holds, None).await,
        }
    }
}

fn is_busy<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Contended)
}

/// SQLite fails at once, without its usual wait, when two processes switch a file to WAL together.
async fn while_busy<F: Future<Output = Result<()>>>(step: impl Fn() -> F) -> Result<()> {
    let started = Instant::now();
    loop {
        let outcome = step().await;
        if !is_busy(&outcome) || started.elapsed() > SETUP {
            return outcome;
        }
        sleep(Duration::from_millis(10)).await;
    }
}

common::implement_store!(Sqlite, SqliteConnection);

#[async_trait]
impl Migrate for Sqlite {
    const MIGRATIONS: &[&str] = &[include_str!("migrations/1.sql"), include_str!("migrations/2.sql")];

    async fn is_installed(&self, session: &mut SqliteSession) -> Result<bool> {
        Ok(!session
            .fetch("SELECT 1 FROM sqlite_schema WHERE name = '{migrations}'", params![])
            .await?
            .is_empty())
    }

    /// The write lock is all that it takes.
    async fn prepare(&self, _: &mut SqliteSession) -> Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Sqlite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sqlite").field(&self.0.pool.connect_options().get_filename()).finish()
    }
}
