//! A store of a test's own, and short ways to drive it.

use std::ops::Deref;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use onceq_core::store::*;
use onceq_core::{ErrorKind, Message, Result};
use onceq_sql::sqlx::{self, AssertSqlSafe, Connection, Executor, PgConnection, SqliteConnection};
use onceq_sql::{Postgres, Sqlite};
use tempfile::TempDir;

pub(crate) const QUEUE: &str = "test.queue";
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const NOW: Duration = Duration::ZERO;
pub(crate) const ALL: usize = usize::MAX;

pub(crate) fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the tests with scripts/test"))
}

pub(crate) fn unique() -> String {
    format!("t{}", Uuid::new_v4().simple())
}

/// The test server's URL with more options.
pub(crate) fn postgres_url(options: &str) -> String {
    let url = setting("ONCEQ_POSTGRES_URL");
    format!("{url}{}{options}", if url.contains('?') { '&' } else { '?' })
}

pub(crate) async fn admin() -> PgConnection {
    PgConnection::connect(&setting("ONCEQ_POSTGRES_URL")).await.unwrap()
}

#[derive(Clone)]
pub(crate) enum Db {
    Postgres(Postgres),
    Sqlite(Sqlite),
}

impl Db {
    pub(crate) async fn connect(url: &str) -> Result<Self> {
        if url.starts_with("sqlite") {
            Sqlite::connect(url).await.map(Self::Sqlite)
        } else {
            Postgres::connect(url).await.map(Self::Postgres)
        }
    }

    pub(crate) async fn close(&self) {
        match self {
            Self::Postgres(store) => store.close().await,
            Self::Sqlite(store) => store.close().await,
        }
    }
}

impl Deref for Db {
    type Target = dyn Store;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Postgres(store) => store,
            Self::Sqlite(store) => store,
        }
    }
}

/// In its statements, `@` stands before the name of a table. It has a table `@effects` of numbers.
#[derive(Clone)]
pub(crate) struct Lab {
    pub(crate) db: Db,
    pub(crate) url: String,
    /// The schema, and the `application_name` of its connections.
    pub(crate) name: String,
    _directory: Option<Arc<TempDir>>,
}

impl Deref for Lab {
    type Target = dyn Store;

    fn deref(&self) -> &Self::Target {
        &*self.db
    }
}

impl Lab {
    pub(crate) async fn postgres() -> Self {
        let name = unique();
        Self::new(postgres_url(&format!("schema={name}&application_name={name}")), name, None).await
    }

    pub(crate) async fn sqlite() -> Self {
        let directory = TempDir::new().unwrap();
        let url = format!("sqlite://{}/store.db", directory.path().display());
        Self::new(url, unique(), Some(directory.into())).await
    }

    async fn new(url: String, name: String, directory: Option<Arc<TempDir>>) -> Self {
        let lab = Self { db: Db::connect(&url).await.unwrap(), url, name, _directory: directory };
        lab.sql("CREATE TABLE @effects (number bigint PRIMARY KEY)").await;
        lab
    }

    pub(crate) async fn run(self, test: impl AsyncFnOnce(&Self)) {
        let outcome = AssertUnwindSafe(tokio::time::timeout(HOUR / 15, test(&self))).catch_unwind().await;
        if self.is_postgres() {
            self.cut_connections().await;
            admin().await.execute(AssertSqlSafe(format!("DROP SCHEMA {} CASCADE", self.name))).await.unwrap();
        }
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).expect("the test hangs");
    }

    pub(crate) fn is_postgres(&self) -> bool {
        matches!(self.db, Db::Postgres(_))
    }

    /// Ends this lab's own sessions on the server.
    pub(crate) async fn cut_connections(&self) {
        let sql = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE application_name = $1";
        sqlx::query(sql).bind(&self.name).execute(&mut admin().await).await.unwrap();
    }

    /// The same tables, as another process would have them.
    pub(crate) async fn again(&self) -> Self {
        self.with_url(&self.url).await
    }

    pub(crate) async fn with_url(&self, url: &str) -> Self {
        Self { db: Db::connect(url).await.unwrap(), ..self.clone() }
    }

    pub(crate) fn text(&self, sql: &str) -> AssertSqlSafe<String> {
        let prefix = if self.is_postgres() { format!("{}.", self.name) } else { "onceq_".into() };
        AssertSqlSafe(sql.replace('@', &prefix))
    }

    pub(crate) async fn sql(&self, sql: &str) {
        match &self.db {
            Db::Postgres(store) => store.pool().execute(self.text(sql)).await.map(drop).unwrap(),
            Db::Sqlite(store) => store.pool().execute(self.text(sql)).await.map(drop).unwrap(),
        }
    }

    pub(crate) async fn count(&self, rows: &str) -> i64 {
        let sql = self.text(&format!("SELECT count(*) FROM {rows}"));
        match &self.db {
            Db::Postgres(store) => sqlx::query_scalar(sql).fetch_one(store.pool()).await.unwrap(),
            Db::Sqlite(store) => sqlx::query_scalar(sql).fetch_one(store.pool()).await.unwrap(),
        }
    }

    /// Runs a statement as a handler would.
    pub(crate) async fn handle(&self, transaction: &mut Box<dyn Transaction>, sql: &str) -> sqlx::Result<()> {
        let (connection, sql) = (transaction.connection(), self.text(sql));
        match connection.downcast_mut::<PgConnection>() {
            Some(connection) => connection.execute(sql).await.map(drop),
            None => connection.downcast_mut::<SqliteConnection>().unwrap().execute(sql).await.map(drop),
        }
    }

    pub(crate) async fn begin(&self, subject: &Subject) -> (Box<dyn Transaction>, Facts) {
        let (transaction, mut facts) = self.open(QUEUE, std::slice::from_ref(subject), HOUR).await.unwrap();
        (transaction, facts.remove(0))
    }

    pub(crate) async fn facts(&self, subject: &Subject) -> Facts {
        let (transaction, facts) = self.begin(subject).await;
        transaction.rollback().await.unwrap();
        facts
    }

    pub(crate) async fn change(&self, subject: &Subject, changes: Changes) {
        self.begin(subject).await.0.commit(changes).await.unwrap();
    }

    pub(crate) async fn put(&self, subject: &Subject, row: Row) {
        self.change(subject, put(row, Some(message(subject)))).await;
    }

    pub(crate) async fn listed(&self, state: State) -> Vec<Stored> {
        self.rows(QUEUE, &filter(state)).await.unwrap()
    }
}

pub(crate) fn subject(name: impl ToString) -> Subject {
    let name = name.to_string();
    let identity = Uuid::new_v5(&Uuid::nil(), name.as_bytes());
    Subject { identity, id: format!("id-{name}"), effect_key: format!("effect-{name}"), key: None }
}

pub(crate) fn keyed(name: impl ToString, key: &str) -> Subject {
    Subject { key: Some(key.into()), ..subject(name) }
}

pub(crate) fn message(subject: &Subject) -> Message {
    let mut message = Message::json("kind", "1", &subject.effect_key, "{}").with_id(&subject.id);
    message.sequence_key.clone_from(&subject.key);
    message
}

pub(crate) fn row(state: State, wait: impl Into<Option<Duration>>) -> Row {
    Row { state, attempts: 0, starts: 0, wait: wait.into(), lease: None, place: None, verdict: None }
}

pub(crate) fn in_line(rank: u64, wake_at: impl Into<Option<u64>>) -> Row {
    Row { place: Some(Place { rank, wake_at: wake_at.into() }), ..row(State::Behind, None) }
}

pub(crate) fn ledger(ledger: LedgerChange) -> Changes {
    Changes { subjects: vec![Change { ledger, row: RowChange::Keep }], ..Changes::default() }
}

pub(crate) fn apply() -> Changes {
    ledger(LedgerChange::Apply)
}

pub(crate) fn put(row: Row, message: Option<Message>) -> Changes {
    let row = RowChange::Put(row, message.map(Arc::new));
    Changes { subjects: vec![Change { ledger: LedgerChange::Keep, row }], ..Changes::default() }
}

/// Applies the subject, deletes its row, moves its key's cursor and wakes the next.
pub(crate) fn advance(key: &str, cursor: impl Into<Option<u64>>) -> Changes {
    Changes {
        subjects: vec![Change { ledger: LedgerChange::Apply, row: RowChange::Delete }],
        keys: vec![KeyChange { key: key.into(), cursor: cursor.into(), wake: true }],
        ..Changes::default()
    }
}

pub(crate) fn lease(duration: Duration) -> Lease {
    Lease { token: Uuid::new_v4(), duration }
}

pub(crate) fn filter(state: State) -> Filter {
    Filter { state, ids: Vec::new(), reason: None, kind: None, after: 0, max_rows: ALL, max_bytes: ALL }
}

pub(crate) fn entry(id: &str, key: Option<&str>) -> OutboxEntry {
    let mut message = Message::json("kind", "1", id, "{}").with_id(id);
    message.sequence_key = key.map(Into::into);
    OutboxEntry { namespace: "test".into(), queue: Some("queue".into()), message }
}

pub(crate) fn failure<T>(outcome: Result<T>) -> ErrorKind {
    outcome.err().expect("the call succeeded").kind()
}

pub(crate) fn about_an_hour(duration: Option<Duration>) -> bool {
    duration.is_some_and(|duration| duration > HOUR / 2 && duration <= HOUR)
}

/// The lab's time limit bounds the wait.
pub(crate) async fn eventually<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
