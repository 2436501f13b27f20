//! What is the same on both databases, written once against a [`Session`].
//!
//! Statements are templates. Each database fills in these words, and takes any other for a table:
//!
//! | Word | Meaning |
//! |---|---|
//! | `{now}` | the time of the statement |
//! | `{microsecond}` | what a number is multiplied by to add it to a time |
//! | `{in $1}` | the test for being in a list |
//! | `{rows}` | the rows given to [`Session::insert`] |
//! | `{skip_locked}` | ends a `SELECT` that locks its rows, and passes over locked ones |
//! | `{unlocked} FROM … {end}` | the condition for being a row of that query which nobody has locked |

pub(crate) mod catalog;
pub(crate) mod changes;
pub(crate) mod facts;
pub(crate) mod leases;
pub(crate) mod migrate;
pub(crate) mod outbox;
pub(crate) mod prune;
pub(crate) mod reports;
pub(crate) mod value;

use std::error::Error as StdError;

use async_trait::async_trait;
use onceq_core::{Error, ErrorKind, Result};
use sqlx::error::DatabaseError;

pub(crate) use value::{Param, Record, Value, params};

/// What a session will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Writes that a crash may undo, because a lost lease only makes a row due at another time.
    Lease,
    Write,
}

#[async_trait]
pub(crate) trait Database: Sync {
    type Session: Session;

    async fn begin(&self, access: Access) -> Result<Self::Session>;

    /// Runs one statement in a session of its own.
    async fn once(&self, access: Access, sql: &str, params: Vec<Param>) -> Result<Vec<Record>> {
        let mut session = self.begin(access).await?;
        let records = session.fetch(sql, params).await?;
        session.commit().await?;
        Ok(records)
    }
}

/// A transaction of the store's own. Dropped, it rolls back.
#[async_trait]
pub(crate) trait Session: Send + Sized {
    async fn fetch(&mut self, sql: &str, params: Vec<Param>) -> Result<Vec<Record>>;

    /// Runs a statement with no parameters but `{rows}`, unless there are none.
    async fn insert(&mut self, sql: &str, rows: Vec<Vec<Param>>) -> Result<()>;

    /// Runs several statements.
    async fn script(&mut self, sql: &str) -> Result<()>;

    async fn commit(self) -> Result<()>;
}

/// Replaces each `{word}` or `{word argument}`. What is put in is not read again.
pub(crate) fn expand(template: &str, fill: impl Fn(&str, &str) -> String) -> String {
    let mut sql = String::with_capacity(template.len() * 2);
    let mut rest = template;
    while let Some((before, (inside, after))) =
        rest.split_once('{').and_then(|(before, after)| Some((before, after.split_once('}')?)))
    {
        let (word, argument) = inside.split_once(' ').unwrap_or((inside, ""));
        sql.push_str(before);
        sql.push_str(&fill(word, argument));
        rest = after;
    }
    sql + rest
}

/// `$1, $2, …`
pub(crate) fn placeholders(count: usize) -> String {
    (1..=count).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ")
}

/// How many records fit, up to the one that passes `max_bytes`. Their first column is their size.
fn fitting(sizes: &[Record], max_bytes: usize) -> Result<usize> {
    let mut bytes = 0;
    for (index, size) in sizes.iter().enumerate() {
        bytes += size.clone().take::<u64>()?;
        if bytes > max_bytes as u64 {
            return Ok(index + 1);
        }
    }
    Ok(sizes.len())
}

/// Gives an error of sqlx its kind. `reported` does so for those that the database itself sent.
pub(crate) fn classify(error: sqlx::Error, reported: fn(&dyn DatabaseError) -> ErrorKind) -> Error {
    let kind = match &error {
        sqlx::Error::Database(error) => reported(error.as_ref()),
        sqlx::Error::Tls(_) => ErrorKind::Denied,
        // This is how rustls refuses a certificate.
        sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData => ErrorKind::Denied,
        sqlx::Error::Configuration(_) | sqlx::Error::Encode(_) => ErrorKind::Invalid,
        sqlx::Error::PoolClosed => return closed(),
        _ => ErrorKind::Unavailable,
    };
    let message = match kind {
        ErrorKind::Unavailable => "the store is unavailable",
        ErrorKind::Contended => "the store is contended",
        ErrorKind::Denied => "the credentials, a certificate or a right was not accepted",
        _ => "the store refused the request",
    };
    Error::new(kind, message).caused_by(error)
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}

/// Whether contention is anywhere in the chain of a handler's error.
pub(crate) fn is_contention(
    error: &(dyn StdError + 'static),
    reported: fn(&dyn DatabaseError) -> ErrorKind,
) -> bool {
    std::iter::successors(Some(error), |&error| error.source()).any(|error| {
        // A wrapper such as anyhow's shows the sources of the error that it holds, but not that error.
        let sent = error.downcast_ref::<sqlx::Error>().and_then(sqlx::Error::as_database_error);
        let sent = sent.or_else(|| error.downcast_ref::<Box<dyn DatabaseError>>().map(AsRef::as_ref));
        sent.map(reported).or_else(|| error.downcast_ref().map(Error::kind)) == Some(ErrorKind::Contended)
    })
}

/// The store's own statements worked at `open`, so a refusal at the commit is the handler's doing.
pub(crate) fn blame_handler(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unavailable | ErrorKind::Contended | ErrorKind::Closed | ErrorKind::Aborted => error,
        _ => aborted().caused_by(error),
    }
}

pub(crate) fn aborted() -> Error {
    Error::new(
        ErrorKind::Aborted,
        "the transaction cannot commit: the handler left it failed, ended it or broke a deferred constraint",
    )
}

/// Implements the store's traits from this module and the type's own `open_transaction`, `lease_due`,
/// `renew_holds`, `take_turn` and `outbox_version`.
macro_rules! implement_store {
    ($store:ty, $connection:ty) => {
        const _: () = {
            use std::time::Duration;

            use onceq_core::{Result, store};
            use $crate::common::{catalog, leases, prune, reports};

            impl store::Transactional for $store {
                type Connection = $connection;
            }

            #[async_trait::async_trait]
            impl store::Store for $store {
                async fn open(
                    &self,
                    queue: &str,
                    subjects: &[store::Subject],
                    patience: Duration,
                ) -> Result<(Box<dyn store::Transaction>, Vec<store::Facts>)> {
                    self.open_transaction(queue, subjects, patience).await
                }

                async fn take_due(
                    &self,
                    queue: &str,
                    lease: store::Lease,
                    max_rows: usize,
                    max_bytes: usize,
                ) -> Result<store::Due> {
                    self.lease_due(queue, lease, max_rows, max_bytes).await
                }

                async fn renew(
                    &self,
                    queue: &str,
                    holds: &[store::Hold],
                    time: Duration,
                ) -> Result<Vec<bool>> {
                    self.renew_holds(queue, holds, time).await
                }

                async fn hand_back(&self, queue: &str, rows: &[(store::Uuid, store::Uuid)]) -> Result<()> {
                    leases::hand_back(self, queue, rows).await
                }

                async fn rows(&self, queue: &str, filter: &store::Filter) -> Result<Vec<store::Stored>> {
                    reports::rows(self, queue, filter).await
                }

                async fn decisions(&self, queue: &str, id: &str) -> Result<Vec<store::Decision>> {
                    reports::decisions(self, queue, id).await
                }

                async fn backlog(&self, queue: Option<&str>) -> Result<Vec<store::Backlog>> {
                    reports::backlog(self, queue).await
                }

                async fn ledger_entry(
                    &self,
                    queue: &str,
                    effect: &str,
                ) -> Result<Option<store::LedgerEntry>> {
                    reports::ledger_entry(self, queue, effect).await
                }

                async fn prune(&self, queue: Option<&str>, age: Duration) -> Result<store::Pruned> {
                    prune::prune(self, queue, age).await
                }

                async fn take_outbox(
                    &self,
                    namespace: &str,
                    max_rows: usize,
                    max_bytes: usize,
                    patience: Duration,
                ) -> Result<Option<(Box<dyn store::OutboxBatch>, Vec<store::OutboxRow>)>> {
                    self.take_turn(namespace, max_rows, max_bytes, patience).await
                }

                async fn outbox_changed(&self, seen: u64) -> u64 {
                    self.outbox_version(seen).await
                }

                fn catalog(&self) -> Option<std::sync::Arc<dyn store::Catalog>> {
                    Some(std::sync::Arc::new(catalog::Tables(self.clone())))
                }
            }
        };
    };
}
pub(crate) use implement_store;
