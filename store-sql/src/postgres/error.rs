//! Sorts Postgres's errors by what a caller can do about them.

use std::time::Duration;

use onceq_core::{Error, ErrorKind, Result};
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgDatabaseError, PgSeverity};

/// The longest wait for one answer. It leaves room for several lock time-outs in one statement.
pub(super) const SILENCE: Duration = Duration::from_secs(30);

pub(super) fn classify(error: sqlx::Error) -> Error {
    crate::common::classify(error, reported)
}

pub(super) fn reported(error: &dyn DatabaseError) -> ErrorKind {
    let code = error.code().unwrap_or_default();
    match (code.get(..2).unwrap_or_default(), &*code) {
        (_, "40001" | "40P01" | "55P03") => ErrorKind::Contended,
        ("28", _) | (_, "42501") => ErrorKind::Denied,
        // No such database.
        ("3D", _) => ErrorKind::Invalid,
        // The connection, resources, an operator, the disk, or a standby where the primary was.
        ("08" | "53" | "57" | "58" | "XX", _) | (_, "25006") => ErrorKind::Unavailable,
        _ if is_fatal(error) => ErrorKind::Unavailable,
        _ => ErrorKind::Invalid,
    }
}

fn is_fatal(error: &dyn DatabaseError) -> bool {
    error.try_downcast_ref::<PgDatabaseError>().is_some_and(|error| error.severity() != PgSeverity::Error)
}

/// Anything but a statement that the server refused.
pub(super) fn is_lost(error: &sqlx::Error) -> bool {
    error.as_database_error().is_none_or(is_fatal)
}

/// A standby still answers, but only a new connection can reach the new primary.
pub(super) fn ends_connection(error: &sqlx::Error) -> bool {
    is_lost(error) || error.as_database_error().is_some_and(|error| error.code().as_deref() == Some("25006"))
}

pub(super) fn silent() -> Error {
    Error::unavailable(format!("the store did not answer within {} s", SILENCE.as_secs()))
}

pub(super) async fn bounded<T>(call: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    tokio::time::timeout(SILENCE, call).await.map_err(|_| silent())?.map_err(classify)
}
