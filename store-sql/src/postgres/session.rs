//! The shared statements on Postgres: its words, its types, and the settings that they run under.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::Result;
use sqlx::postgres::types::PgInterval;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Row, TypeInfo, ValueRef};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use uuid::Uuid;

use super::error::{self, SILENCE};
use super::pool::{Loan, Start};
use super::transaction::GUARD;
use super::{Inner, Postgres};
use crate::common::{self, Access, Database, Param, Record, Session, Value};

/// Microseconds from 1970 to 2000, where Postgres counts from.
const EPOCH: i64 = 946_684_800_000_000;

/// Every statement here has one right index, and statistics on tables that churn must not hide it.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 5000;
    SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off;
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;";

/// A time-out as a setting, for which zero would mean none.
pub(super) fn millis(duration: Duration) -> String {
    duration.as_millis().clamp(1, i32::MAX as u128).to_string()
}

struct Begin(String);

impl Start for Begin {
    type Output = ();

    async fn start(&self, connection: &mut PgConnection) -> sqlx::Result<()> {
        connection.execute(AssertSqlSafe(&*self.0)).await.map(drop)
    }
}

#[async_trait]
impl Database for Postgres {
    type Session = PgSession;

    async fn begin(&self, access: Access) -> Result<PgSession> {
        self.session(access, None, SILENCE).await
    }
}

impl Postgres {
    pub(super) async fn session(
        &self,
        access: Access,
        place: Option<OwnedSemaphorePermit>,
        patience: Duration,
    ) -> Result<PgSession> {
        let durability = match access {
            Access::Read => "",
            Access::Lease => "SET LOCAL synchronous_commit = off",
            Access::Write => {
                "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
            }
        };
        let patience = millis(patience);
        let sql = format!("{BEGIN} SET LOCAL idle_in_transaction_session_timeout = {patience}; {durability}");
        let (loan, ()) = self.0.lender.lend(place, Begin(sql)).await?;
        Ok(PgSession { loan, store: self.0.clone() })
    }
}

#[derive(Debug)]
pub(crate) struct PgSession {
    pub(super) loan: Loan,
    pub(super) store: Arc<Inner>,
}

impl PgSession {
    async fn run(&mut self, sql: String, params: Vec<Param>) -> Result<Vec<Record>> {
        let outcome = timeout(SILENCE, query(sql, params).fetch_all(self.loan.connection())).await;
        self.loan.judge(outcome)?.iter().map(record).collect::<sqlx::Result<_>>().map_err(error::classify)
    }
}

#[async_trait]
impl Session for PgSession {
    async fn fetch(&mut self, sql: &str, params: Vec<Param>) -> Result<Vec<Record>> {
        self.run(expand(sql, &self.store.quoted, ""), params).await
    }

    /// Only a handler's transaction inserts this way. If the handler ended it, the guard is gone and
    /// nothing is inserted, where a bare statement would commit by itself.
    async fn insert(&mut self, sql: &str, rows: Vec<Vec<Param>>) -> Result<()> {
        let Some(width) = rows.first().map(Vec::len) else { return Ok(()) };
        let mut columns = vec![Vec::with_capacity(rows.len()); width];
        for row in rows {
            columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
        }
        let source = format!(
            "SELECT * FROM unnest({}) WHERE EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE name = '{GUARD}')",
            common::placeholders(width)
        );
        let sql = expand(sql, &self.store.quoted, &source);
        self.run(sql, columns.into_iter().map(Param::List).collect()).await.map(drop)
    }

    async fn script(&mut self, sql: &str) -> Result<()> {
        let sql = AssertSqlSafe(expand(sql, &self.store.quoted, ""));
        let outcome = timeout(SILENCE, self.loan.connection().execute(sql)).await;
        self.loan.judge(outcome).map(drop)
    }

    async fn commit(self) -> Result<()> {
        self.loan.commit("COMMIT").await
    }
}

pub(super) fn expand(template: &str, schema: &str, rows: &str) -> String {
    common::expand(template, |word, argument| match word {
        "now" => "statement_timestamp()".into(),
        "microsecond" => "interval '1 microsecond'".into(),
        "in" => format!("= ANY ({argument})"),
        "rows" => rows.into(),
        "skip_locked" => "FOR UPDATE SKIP LOCKED".into(),
        "unlocked" => "ctid = ANY (ARRAY(SELECT ctid".into(),
        "end" => "FOR UPDATE SKIP LOCKED))".into(),
        "schema" => schema.into(),
        // The schema may be the user's own, with a table of migrations in it.
        "migrations" => format!("{schema}.onceq_migrations"),
        name => format!("{schema}.{name}"),
    })
}

pub(super) fn query(sql: String, params: Vec<Param>) -> Query<'static, sqlx::Postgres, PgArguments> {
    macro_rules! array {
        ($items:ident, $variant:ident) => {
            Vec::from_iter(
                $items.into_iter().map(|item| if let Param::$variant(item) = item { item } else { None }),
            )
        };
    }
    params.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, param| match param {
        Param::Int(value) => query.bind(value),
        Param::Text(value) => query.bind(value),
        Param::Bytes(value) => query.bind(value),
        Param::Uuid(value) => query.bind(value),
        Param::List(items) => match items.first() {
            Some(Param::Int(_)) => query.bind(array!(items, Int)),
            Some(Param::Bytes(_)) => query.bind(array!(items, Bytes)),
            Some(Param::Uuid(_)) => query.bind(array!(items, Uuid)),
            _ => query.bind(array!(items, Text)),
        },
    })
}

fn record(row: &PgRow) -> sqlx::Result<Record> {
    let value = |index| {
        let raw = row.try_get_raw(index)?;
        if raw.is_null() {
            return Ok(Value::Null);
        }
        Ok(match raw.type_info().name() {
            "INT8" => Value::Int(row.try_get(index)?),
            "INT4" => Value::Int(row.try_get::<i32, _>(index)?.into()),
            "BOOL" => Value::Int(row.try_get::<bool, _>(index)?.into()),
            "TIMESTAMPTZ" => Value::Int(row.try_get_unchecked::<i64, _>(index)?.saturating_add(EPOCH)),
            "INTERVAL" => {
                let PgInterval { days, microseconds, .. } = row.try_get(index)?;
                Value::Int(i64::from(days).saturating_mul(86_400_000_000).saturating_add(microseconds))
            }
            "UUID" => Value::Text(row.try_get::<Uuid, _>(index)?.to_string()),
            "BYTEA" => Value::Bytes(row.try_get(index)?),
            _ => Value::Text(row.try_get(index)?),
        })
    };
    (0..row.len()).map(value).collect()
}
