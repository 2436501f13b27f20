//! A message's transaction: one round trip to open it, and one to commit it.
//!
//! `open` records each free effect as applied, so a `COMMIT` of the handler's own would mark effects
//! that never happened. A held cursor prevents that: Postgres runs its query at commit, and the query
//! fails. Our commit closes the cursor first, which also proves that this very transaction is alive.

use std::any::Any;
use std::time::Duration;

use async_trait::async_trait;
use onceq_core::store::{Changes, Facts, Subject, Transaction};
use onceq_core::{Error, Result};
use serde_json::Value as Json;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Row};

use super::pool::{self, Start};
use super::session::{PgSession, millis};
use super::text::Call;
use super::{Postgres, error};
use crate::common::changes::{Opened, Writes};
use crate::common::facts::{self, Found};
use crate::common::value::micros;
use crate::common::{self, Record, Value};

pub(super) const GUARD: &str = "onceq_guard";
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;";

/// Statements that start with [`BEGIN`].
struct Open(String);

impl Start for Open {
    type Output = Option<String>;

    async fn start(&self, connection: &mut PgConnection) -> sqlx::Result<Option<String>> {
        let begun = pool::nest(connection, BEGIN).await?;
        let sql = &self.0[if begun { BEGIN.len() } else { 0 }..];
        connection.fetch_one(AssertSqlSafe(sql)).await?.try_get_unchecked(0)
    }
}

impl Postgres {
    pub(super) async fn open_transaction(
        &self,
        queue: &str,
        subjects: &[Subject],
        patience: Duration,
    ) -> Result<(Box<dyn Transaction>, Vec<Facts>)> {
        let store = &self.0;
        let place = store.lender.place().await?;
        let mut sql = String::with_capacity(300 + 150 * subjects.len());
        sql.extend([
            BEGIN,
            "DECLARE ",
            GUARD,
            " CURSOR WITH HOLD FOR SELECT ",
            &store.quoted,
            ".refuse_commit();",
        ]);
        let call = if let [Subject { identity, id, effect_key, key: None }] = subjects {
            let call = Call::new(&mut sql, &store.quoted, "lock_subject");
            call.text(queue).text(effect_key).text(id).text(&identity.to_string())
        } else {
            let mut sorted: Vec<_> = subjects.iter().collect();
            sorted.sort_unstable_by_key(|subject| &subject.effect_key);
            Call::new(&mut sql, &store.quoted, "lock_subjects")
                .text(queue)
                .texts(facts::keys(subjects))
                .texts(sorted.iter().map(|subject| &*subject.effect_key))
                .texts(sorted.iter().map(|subject| &*subject.id))
                .values(sorted.iter().map(|subject| Some(subject.identity)))
        };
        call.text(&millis(patience)).text(store.client_check).end();
        let (loan, answer) = store.lender.lend(Some(place), Open(sql)).await?;

        let (durability, facts) = match answer {
            Some(answer) => read(&answer, subjects)?,
            None => ("on", vec![Facts::default(); subjects.len()]),
        };
        let session = PgSession { loan, store: store.clone() };
        Ok((
            Box::new(PgTransaction { session, opened: Opened::new(queue, subjects, &facts), durability }),
            facts,
        ))
    }
}

/// Reads the answer of `lock_subjects`: the `synchronous_commit` to commit with, and the facts.
fn read(answer: &str, subjects: &[Subject]) -> Result<(&'static str, Vec<Facts>)> {
    type Table = Option<Vec<Vec<Json>>>;
    let (setting, ledger, rows, lines): (String, Table, Table, Table) = serde_json::from_str(answer)
        .map_err(|cause| Error::invalid("the store's answer cannot be read").caused_by(cause))?;
    let value = |json| match json {
        Json::String(text) => Value::Text(text),
        other => other.as_i64().map_or(Value::Null, Value::Int),
    };
    let records = |table: Table| -> Vec<Record> {
        table.into_iter().flatten().map(|row| row.into_iter().map(value).collect()).collect()
    };
    let found = Found { ledger: records(ledger), rows: records(rows), lines: records(lines) };
    let durable = ["local", "remote_write", "remote_apply"].into_iter().find(|level| *level == setting);
    Ok((durable.unwrap_or("on"), found.into_facts(subjects)?))
}

#[derive(Debug)]
struct PgTransaction {
    session: PgSession,
    opened: Opened,
    durability: &'static str,
}

impl PgTransaction {
    async fn write(mut self, changes: Changes) -> Result<()> {
        // Messages travel as parameters, in a round trip of their own: the text of a statement that is
        // slow or fails is logged by sqlx and by the server.
        let writes = self.opened.write_payloads(&mut self.session, &changes, true).await?;
        let Writes { recorded, freed, deleted, cursors, woken } = writes;

        let mut sql = String::with_capacity(128);
        sql.extend(["CLOSE ", GUARD, ";"]);
        if recorded.len() + freed.len() + deleted.len() + cursors.len() + woken.len() > 0 {
            Call::new(&mut sql, &self.session.store.quoted, "settle_subjects")
                .text(&self.opened.queue)
                .texts(recorded.iter().map(|(subject, _)| &*subject.effect_key))
                .texts(recorded.iter().map(|(subject, _)| &*subject.id))
                .values(recorded.iter().map(|(_, claim)| claim.map(|claim| claim.token)))
                .values(recorded.iter().map(|(_, claim)| claim.map(|claim| micros(claim.duration))))
                .texts(freed)
                .values(deleted.into_iter().map(Some))
                .texts(cursors.iter().map(|(key, _)| *key))
                .values(cursors.iter().map(|(_, cursor)| Some((*cursor).min(i64::MAX as u64))))
                .texts(woken)
                .end();
        }
        sql.extend(["SET LOCAL synchronous_commit='", self.durability, "';COMMIT"]);
        self.session.loan.commit(AssertSqlSafe(sql)).await
    }
}

#[async_trait]
impl Transaction for PgTransaction {
    fn connection(&mut self) -> &mut (dyn Any + Send) {
        self.session.loan.connection()
    }

    fn is_contention(&self, error: &(dyn std::error::Error + 'static)) -> bool {
        common::is_contention(error, error::reported)
    }

    async fn commit(self: Box<Self>, changes: Changes) -> Result<()> {
        self.opened.check(&changes)?;
        self.write(changes).await.map_err(common::blame_handler)
    }

    async fn rollback(mut self: Box<Self>) -> Result<()> {
        self.session.loan.rollback().await
    }
}
