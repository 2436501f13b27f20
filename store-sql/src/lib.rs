//! The ledger, waiting messages and outbox of onceq, on Postgres and SQLite.
