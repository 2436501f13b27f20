//! The ledger, waiting messages and outbox of onceq, on Postgres and SQLite.
//!
//! Each database is a cargo feature: `postgres` gives `Postgres`, and `sqlite` gives `Sqlite`.

#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod common;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

#[cfg(feature = "postgres")]
pub use postgres::Postgres;
#[cfg(feature = "sqlite")]
pub use sqlite::Sqlite;
pub use sqlx;
