//! A run's schema in Postgres: the effect that everyone writes, and the check of it.

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool};

use crate::job::Job;
use crate::trial::{Run, server};

pub const INSERT: &str = "INSERT INTO effects (id, account) VALUES ($1, $2)";

/// Names in statements mean the run's own tables.
pub fn url(run: &Run) -> Result<String> {
    Ok(format!("{}?options=-c%20search_path%3D{}", server("postgres")?, run.name))
}

pub async fn connect(run: &Run) -> Result<PgConnection> {
    Ok(PgConnection::connect(&url(run)?).await?)
}

pub async fn execute(run: &Run, script: String) -> Result<()> {
    sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut connect(run).await?).await?;
    Ok(())
}

/// `plain_ledger` is the others' ledger. onceq adds its own tables.
pub async fn create(run: &Run) -> Result<()> {
    let tables = r#"
        CREATE TABLE effects (position int8 GENERATED ALWAYS AS IDENTITY, id int8 NOT NULL, account int8);
        CREATE TABLE plain_ledger (effect_key text COLLATE "C" PRIMARY KEY, recorded timestamptz DEFAULT now())"#;
    execute(run, format!("CREATE SCHEMA {}; {tables}", run.name)).await
}

pub async fn remove(run: &Run) -> Result<()> {
    execute(run, format!("DROP SCHEMA IF EXISTS {} CASCADE", run.name)).await
}

/// Opens every connection, so that no handshake is timed.
pub async fn warm(pool: &PgPool) -> Result<()> {
    try_join_all((0..pool.options().get_max_connections()).map(|_| pool.acquire())).await?;
    Ok(())
}

pub async fn insert(connection: &mut PgConnection, job: &Job) -> sqlx::Result<()> {
    let (id, account) = columns(job);
    sqlx::query(INSERT).bind(id).bind(account).execute(connection).await.map(drop)
}

pub async fn insert_all(connection: &mut PgConnection, jobs: &[Job]) -> sqlx::Result<()> {
    let (ids, accounts): (Vec<_>, Vec<_>) = jobs.iter().map(columns).unzip();
    let insert =
        sqlx::query("INSERT INTO effects (id, account) SELECT * FROM unnest($1::int8[], $2::int8[])");
    insert.bind(ids).bind(accounts).execute(connection).await.map(drop)
}

pub fn columns(job: &Job) -> (i64, Option<i64>) {
    (job.id as i64, job.account.map(|account| account as i64))
}

/// Checks that at least `done` effects are there, each once, and each right after the one before it
/// of its key.
pub async fn verify(run: &Run, done: u64) -> Result<()> {
    let check = "SELECT count(*), count(DISTINCT id), count(*) FILTER (WHERE id <> expected)
                 FROM (SELECT id, coalesce(lag(id) OVER line + $1, account) AS expected FROM effects
                       WINDOW line AS (PARTITION BY account ORDER BY position)) AS lined";
    let check = sqlx::query_as(check).bind(run.load.keys.map(|keys| keys as i64));
    let (rows, distinct, misplaced): (i64, i64, i64) = check.fetch_one(&mut connect(run).await?).await?;
    ensure!(rows == distinct, "{} effects were doubled", rows - distinct);
    ensure!(rows as u64 >= done, "only {rows} of {done} effects are there");
    ensure!(misplaced == 0, "{misplaced} effects are out of order");
    Ok(())
}
