//! The outbox: its order, its turns, and the signal that wakes a relay.

use std::time::Duration;

use futures_util::future::join_all;
use onceq_core::ErrorKind;
use onceq_core::store::*;
use onceq_sql::sqlx::{self, Executor};
use tokio::time::{sleep, timeout};

use crate::lab::*;

run_on!(postgres, sqlite => [
    an_entry_shares_the_fate_of_its_transaction,
    a_deferred_row_holds_up_only_its_key,
    one_turn_is_out_at_a_time,
    a_silent_relay_loses_its_turn,
    a_damaged_row_holds_up_only_its_key,
    a_commit_anywhere_wakes_the_relay,
]);

async fn enqueue(lab: &Lab, entries: impl IntoIterator<Item = OutboxEntry>, commit: bool) {
    macro_rules! enqueue {
        ($store:ident) => {{
            let mut transaction = $store.pool().begin().await.unwrap();
            for entry in entries {
                $store.enqueue(&mut transaction, entry).await.unwrap();
            }
            if commit { transaction.commit().await } else { transaction.rollback().await }.unwrap()
        }};
    }
    match &lab.db {
        Db::Postgres(store) => enqueue!(store),
        Db::Sqlite(store) => enqueue!(store),
    }
}

async fn take(lab: &Lab) -> Option<(Box<dyn OutboxBatch>, Vec<OutboxRow>)> {
    lab.take_outbox("test", ALL, ALL, HOUR).await.unwrap()
}

/// The ids of what may be sent, which is then sent.
async fn drain(lab: &Lab) -> Vec<String> {
    let Some((batch, rows)) = take(lab).await else { return Vec::new() };
    batch.finish(&vec![Relayed::Sent; rows.len()]).await.unwrap();
    rows.into_iter().map(|row| row.message.id).collect()
}

async fn an_entry_shares_the_fate_of_its_transaction(lab: &Lab) {
    enqueue(lab, [entry("undone", Some("key"))], false).await;
    enqueue(lab, ["1", "2", "3"].map(|id| entry(id, Some("key"))), true).await;
    enqueue(lab, [OutboxEntry { namespace: "other".into(), ..entry("elsewhere", None) }], true).await;
    lab.change(
        &subject(1),
        Changes { outbox: ["4", "5"].map(|id| entry(id, Some("key"))).into(), ..apply() },
    )
    .await;
    for (max_rows, max_bytes, count) in [(2, ALL, 2), (ALL, 0, 1)] {
        let (batch, rows) = lab.take_outbox("test", max_rows, max_bytes, HOUR).await.unwrap().unwrap();
        assert_eq!((rows.len(), &rows[0].message), (count, &entry("1", Some("key")).message));
        batch.finish(&vec![Relayed::Kept; count]).await.unwrap();
    }
    assert_eq!(drain(lab).await, ["1", "2", "3", "4", "5"]);
    assert!(take(lab).await.is_none());
}

async fn a_deferred_row_holds_up_only_its_key(lab: &Lab) {
    let defer = |wait| Relayed::Deferred { wait, error: "no route".into() };
    enqueue(lab, [entry("free", None), entry("a1", Some("a")), entry("b1", Some("b"))], true).await;
    take(lab).await.unwrap().0.finish(&[defer(HOUR), defer(HOUR), defer(NOW)]).await.unwrap();
    let routed = OutboxEntry { queue: None, ..entry("routed", Some("a")) };
    enqueue(lab, [entry("free2", None), entry("a2", Some("a")), entry("b2", Some("b")), routed], true).await;

    let (batch, rows) = take(lab).await.unwrap();
    let found: Vec<_> = rows.iter().map(|row| (&*row.message.id, row.failures)).collect();
    assert_eq!(found, [("b1", 1), ("free2", 0), ("b2", 0), ("routed", 0)]);
    batch.finish(&vec![Relayed::Sent; 4]).await.unwrap();
    assert_eq!(lab.count("@outbox WHERE error = 'no route'").await, 2);
    lab.sql("UPDATE @outbox SET deferred_until = NULL").await;
    assert_eq!(drain(lab).await, ["free", "a1", "a2"]);
}

async fn one_turn_is_out_at_a_time(lab: &Lab) {
    let other = lab.again().await;
    enqueue(lab, [entry("1", None), OutboxEntry { namespace: "other".into(), ..entry("2", None) }], true)
        .await;
    let turn = take(lab).await.unwrap();
    assert!(take(lab).await.is_none() && take(&other).await.is_none());
    assert!(lab.take_outbox("other", ALL, ALL, HOUR).await.unwrap().is_some());

    // The turn holds no lock that a writer needs.
    other.change(&subject(1), Changes { outbox: vec![entry("3", None)], ..apply() }).await;
    drop(turn);
    assert_eq!(eventually(async || take(&other).await).await.1.len(), 2);
}

async fn a_silent_relay_loses_its_turn(lab: &Lab) {
    enqueue(lab, [entry("1", None)], true).await;
    let (silent, _) = lab.take_outbox("test", ALL, ALL, Duration::from_secs(2)).await.unwrap().unwrap();
    let (next, _) = eventually(async || take(lab).await).await;
    assert_eq!(failure(silent.finish(&[Relayed::Sent]).await), ErrorKind::Unavailable);
    next.finish(&[Relayed::Kept]).await.unwrap();
    assert_eq!(drain(lab).await, ["1"]);
}

async fn a_damaged_row_holds_up_only_its_key(lab: &Lab) {
    enqueue(lab, [entry("a1", Some("a"))], true).await;
    lab.sql("UPDATE @outbox SET message = substr(message, 3)").await;
    enqueue(lab, [entry("a2", Some("a")), entry("b1", Some("b"))], true).await;
    assert_eq!(drain(lab).await, ["b1"]);
    assert_eq!((lab.count("@outbox").await, lab.count("@outbox WHERE error IS NOT NULL").await), (2, 1));
}

/// The outbox's number, once it has stopped changing.
async fn quiet(lab: &Lab, mut seen: u64) -> u64 {
    while let Ok(version) = timeout(Duration::from_millis(700), lab.outbox_changed(seen)).await {
        seen = version;
    }
    seen
}

/// Bounded well below the half minute after which a listener's number changes anyway.
async fn changed(lab: &Lab, seen: u64) -> u64 {
    timeout(Duration::from_secs(15), lab.outbox_changed(seen)).await.expect("the relay was not woken")
}

async fn a_commit_anywhere_wakes_the_relay(lab: &Lab) {
    enqueue(lab, [entry("first", None)], true).await;
    let mut seen = changed(lab, 0).await;
    for writer in [lab.clone(), lab.again().await] {
        seen = quiet(lab, seen).await;
        let commit = async {
            sleep(Duration::from_millis(20)).await;
            enqueue(&writer, [entry("next", None)], true).await;
        };
        let (version, ()) = tokio::join!(changed(lab, seen), commit);
        assert_ne!(version, seen);
    }
}

mod concurrent {
    use super::*;

    run_on!(postgres => [
        order_is_that_of_the_commits,
        serializable_writers_do_not_conflict,
        the_listener_outlives_its_connection,
    ]);

    async fn order_is_that_of_the_commits(lab: &Lab) {
        let Db::Postgres(store) = &lab.db else { unreachable!() };
        let mut open = Vec::new();
        for id in ["late", "second", "first"] {
            let mut transaction = store.pool().begin().await.unwrap();
            store.enqueue(&mut transaction, entry(id, Some("key"))).await.unwrap();
            store.enqueue(&mut transaction, entry(&format!("{id}+"), Some("key"))).await.unwrap();
            open.push(transaction);
        }
        open.pop().unwrap().commit().await.unwrap();
        open.pop().unwrap().commit().await.unwrap();
        assert_eq!(drain(lab).await, ["first", "first+", "second", "second+"]);
        open.pop().unwrap().commit().await.unwrap();
        assert_eq!(drain(lab).await, ["late", "late+"]);
    }

    async fn serializable_writers_do_not_conflict(lab: &Lab) {
        let Db::Postgres(store) = &lab.db else { unreachable!() };
        lab.sql("VACUUM ANALYZE @outbox").await;
        let write = async |_| {
            for _ in 0..20 {
                let mut transaction = store.pool().begin().await?;
                transaction.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE").await?;
                store.enqueue(&mut transaction, entry("id", Some("key"))).await.unwrap();
                transaction.commit().await?;
            }
            Ok::<_, sqlx::Error>(())
        };
        join_all((0..6).map(write)).await.into_iter().for_each(Result::unwrap);
        assert_eq!(drain(lab).await.len(), 120);
    }

    async fn the_listener_outlives_its_connection(lab: &Lab) {
        let seen = quiet(lab, changed(lab, 0).await).await;
        lab.cut_connections().await;
        let seen = quiet(lab, changed(lab, seen).await).await;
        enqueue(lab, [entry("1", None)], true).await;
        assert_ne!(changed(lab, seen).await, seen);
    }
}
