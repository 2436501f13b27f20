//! The shared statements on SQLite: its words, its types and its errors.

use async_trait::async_trait;
use jiff::Timestamp;
use onceq_core::{Error, ErrorKind, Result};
use serde_json::Value as Json;
use sqlx::error::DatabaseError;
use sqlx::pool::PoolConnection;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Executor, Row, SqliteConnection, TypeInfo, ValueRef};

use super::Sqlite;
use super::writer::Writing;
use crate::common::{self, Access, Database, Param, Record, Session, Value};

#[async_trait]
impl Database for Sqlite {
    type Session = SqliteSession;

    async fn begin(&self, access: Access) -> Result<SqliteSession> {
        match access {
            Access::Read => self.0.pool.acquire().await.map(SqliteSession::Reading).map_err(classify),
            Access::Lease | Access::Write => self.0.writer.begin().await.map(SqliteSession::Writing),
        }
    }
}

#[derive(Debug)]
pub(crate) enum SqliteSession {
    Reading(PoolConnection<sqlx::Sqlite>),
    Writing(Writing),
}

impl SqliteSession {
    pub(super) fn connection(&mut self) -> &mut SqliteConnection {
        match self {
            Self::Reading(connection) => connection,
            Self::Writing(writing) => writing.connection(),
        }
    }
}

#[async_trait]
impl Session for SqliteSession {
    async fn fetch(&mut self, sql: &str, params: Vec<Param>) -> Result<Vec<Record>> {
        run(self.connection(), sql, params).await
    }

    async fn insert(&mut self, sql: &str, rows: Vec<Vec<Param>>) -> Result<()> {
        for row in rows {
            run(self.connection(), sql, row).await?;
        }
        Ok(())
    }

    async fn script(&mut self, sql: &str) -> Result<()> {
        self.connection().execute(AssertSqlSafe(expand(sql, 0))).await.map(drop).map_err(classify)
    }

    async fn commit(self) -> Result<()> {
        match self {
            Self::Reading(_) => Ok(()),
            Self::Writing(writing) => writing.commit().await,
        }
    }
}

pub(super) async fn run(
    connection: &mut SqliteConnection,
    sql: &str,
    params: Vec<Param>,
) -> Result<Vec<Record>> {
    let query = sqlx::query(AssertSqlSafe(expand(sql, params.len())));
    let query = params.into_iter().fold(query, |query, param| match param {
        Param::Int(value) => query.bind(value),
        Param::Text(value) => query.bind(value),
        Param::Bytes(value) => query.bind(value),
        Param::Uuid(value) => query.bind(value.map(|uuid| uuid.to_string())),
        list @ Param::List(_) => query.bind(json(list).to_string()),
    });
    // SQLite reads the same clock, but only to the millisecond, and a retry must never come early.
    let rows = query.bind(Timestamp::now().as_microsecond()).fetch_all(connection).await;
    rows.and_then(|rows| rows.iter().map(record).collect()).map_err(classify)
}

fn expand(template: &str, params: usize) -> String {
    common::expand(template, |word, argument| match word {
        "now" => format!("${}", params + 1),
        "microsecond" => "1".into(),
        "in" => format!("IN (SELECT value FROM json_each({argument}))"),
        "rows" => format!("VALUES ({})", common::placeholders(params)),
        "skip_locked" => String::new(),
        "unlocked" => "rowid IN (SELECT rowid".into(),
        "end" => ")".into(),
        name => format!("onceq_{name}"),
    })
}

fn json(param: Param) -> Json {
    match param {
        Param::Int(value) => value.into(),
        Param::Text(value) => value.into(),
        Param::Bytes(value) => value.into(),
        Param::Uuid(value) => value.map(|uuid| uuid.to_string()).into(),
        Param::List(items) => items.into_iter().map(json).collect(),
    }
}

fn record(row: &SqliteRow) -> sqlx::Result<Record> {
    let value = |index| {
        let raw = row.try_get_raw(index)?;
        Ok(match raw.type_info().name() {
            _ if raw.is_null() => Value::Null,
            "INTEGER" => Value::Int(row.try_get(index)?),
            "BLOB" => Value::Bytes(row.try_get(index)?),
            _ => Value::Text(row.try_get(index)?),
        })
    };
    (0..row.len()).map(value).collect()
}

pub(super) fn classify(error: sqlx::Error) -> Error {
    common::classify(error, reported)
}

pub(super) fn reported(error: &dyn DatabaseError) -> ErrorKind {
    // The low byte of an extended result code is its primary one.
    match error.code().and_then(|code| code.parse::<u32>().ok()).map(|code| code & 0xff) {
        // BUSY, LOCKED, PROTOCOL
        Some(5 | 6 | 15) => ErrorKind::Contended,
        // PERM, READONLY, AUTH
        Some(3 | 8 | 23) => ErrorKind::Denied,
        // NOMEM, IOERR, CORRUPT, FULL, CANTOPEN
        Some(7 | 10 | 11 | 13 | 14) => ErrorKind::Unavailable,
        _ => ErrorKind::Invalid,
    }
}
