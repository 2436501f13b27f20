//! The test kit, used as a user would.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use onceq::memory::MemoryStore;
use onceq::testing::{Crash, Kit, Outcome};
use onceq::{Consumer, Failure, Postgres, Reason, Received, Replay, Retry, Select, Sqlite, Task, Tx, sqlx};
use tokio::time::sleep;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

async fn kit_with(numbers: impl IntoIterator<Item = u64>) -> Kit {
    let kit = Kit::new("accounts").await.unwrap();
    for number in numbers {
        kit.publish(&change(number)).await.unwrap();
    }
    kit
}

async fn apply(change: Change, tx: &mut Tx<MemoryStore>) -> Result<(), Failure> {
    tx.connection().write(change.effect_key());
    tx.publish("statements", &change)?;
    Ok(())
}

/// A handler that succeeds, and the count of its calls.
fn counting() -> (impl FnOnce(Change) -> std::future::Ready<Result<(), Failure>> + Clone, Arc<AtomicU32>) {
    let calls = Arc::new(AtomicU32::new(0));
    let count = calls.clone();
    let handler = move |_| {
        count.fetch_add(1, SeqCst);
        std::future::ready(Ok(()))
    };
    (handler, calls)
}

fn reasons(outcome: &Outcome) -> Vec<Reason> {
    outcome.records.iter().map(|record| record.reason).collect()
}

#[tokio::test]
async fn a_duplicate_is_suppressed_and_makes_no_follow_up() {
    let kit = kit_with([]).await;
    kit.publish_twice(&change(1)).await.unwrap();
    let outcome = kit.run(|consumer| consumer.on_tx(apply)).await.unwrap();
    assert_eq!((outcome.applied, outcome.duplicates, outcome.retries), (1, 1, 0));
    let [follow_up] = &outcome.follow_ups[..] else { panic!("{outcome:?}") };
    assert_eq!((follow_up.queue.as_deref(), &*follow_up.message.effect_key), (Some("statements"), "north:1"));
    assert_eq!(kit.database().effects(), ["north:1"]);
}

#[tokio::test]
async fn months_of_retry_pass_and_a_record_can_be_replayed() {
    let kit = kit_with([1]).await;
    let retry = Retry::delays([HOUR, 24 * HOUR, 2400 * HOUR]);
    let down = async |_: Change| Err(Failure::temporary("the bank is down"));
    let outcome = kit.run(|consumer| consumer.retry(retry.clone()).on(down)).await.unwrap();
    assert_eq!((outcome.retries, reasons(&outcome)), (3, vec![Reason::AttemptsExhausted]));
    assert!((2425 * HOUR..2425 * HOUR + HOUR / 60).contains(&outcome.elapsed), "{outcome:?}");

    kit.review().replay(&Select::all(), &Replay::default()).await.unwrap();
    let outcome = kit.run(|consumer| consumer.on_tx(apply)).await.unwrap();
    assert_eq!((outcome.applied, outcome.retries, outcome.records.len()), (1, 0, 0));
}

#[tokio::test]
async fn a_follow_up_to_its_own_queue_runs_when_it_is_due() {
    let kit = kit_with([1]).await;
    let describe = |consumer: Consumer<MemoryStore>| {
        consumer.on_tx(async |task: Change, tx: &mut Tx<MemoryStore>| {
            tx.publish("accounts", change(task.number + 1).to_message()?.after(24 * HOUR))?;
            Ok(())
        })
    };
    let outcome = kit.run_for(23 * HOUR, describe).await.unwrap();
    assert_eq!((outcome.applied, outcome.elapsed.as_secs() / 60), (1, 23 * 60));
    assert_eq!(kit.run_for(365 * 24 * HOUR, describe).await.unwrap().applied, 365);
}

#[tokio::test]
async fn a_handlers_own_waits_and_its_deadline_are_virtual() {
    let slow = async |task: Change| {
        sleep(task.number as u32 * HOUR / 60).await;
        Ok(())
    };
    let outcome = kit_with([4, 6]).await.run(|consumer| consumer.on(slow)).await.unwrap();
    assert_eq!((outcome.applied, reasons(&outcome)), (1, vec![Reason::DeadlineExceeded]));
}

#[tokio::test]
async fn a_transaction_commits_once_whichever_side_of_the_commit_it_dies() {
    for (moment, duplicates) in [(Crash::BeforeCommit, 0), (Crash::AfterCommit, 1)] {
        let kit = kit_with([1]).await;
        kit.crash(moment);
        let outcome = kit.run(|consumer| consumer.on_tx(apply)).await.unwrap();
        assert_eq!((outcome.applied, outcome.duplicates, outcome.follow_ups.len()), (1, duplicates, 1));
        assert_eq!(kit.database().effects(), ["north:1"]);
    }
}

#[tokio::test]
async fn a_crash_before_the_record_shows_each_kind_of_handlers_promise() {
    let unknown = vec![Reason::OutcomeUnknown];
    for (kind, expected) in
        [("plain", (2, 1, vec![])), ("idempotent", (2, 1, vec![])), ("external", (1, 0, unknown))]
    {
        let (kit, (handler, calls)) = (kit_with([1]).await, counting());
        kit.crash(Crash::BeforeCommit);
        let run = kit.run(|consumer| match kind {
            "plain" => consumer.on(handler.clone()),
            "idempotent" => consumer.on_idempotent(handler.clone()),
            _ => consumer.on_external(handler.clone()),
        });
        let outcome = run.await.unwrap();
        assert_eq!((calls.load(SeqCst), outcome.applied, reasons(&outcome)), expected, "{kind}");
    }
}

#[tokio::test]
async fn an_external_effect_that_was_marked_is_not_repeated() {
    let (kit, (handler, calls)) = (kit_with([1]).await, counting());
    kit.crash(Crash::AfterCommit);
    let outcome = kit.run(|consumer| consumer.on_external(handler.clone())).await.unwrap();
    assert_eq!(
        (calls.load(SeqCst), outcome.applied, outcome.duplicates, outcome.records.len()),
        (1, 1, 1, 0)
    );
}

#[tokio::test]
async fn repeated_crashes_reach_the_delivery_limit() {
    let kit = kit_with([1]).await;
    (0..5).for_each(|_| kit.crash(Crash::BeforeCommit));
    let outcome = kit.run(|consumer| consumer.on_tx(apply)).await.unwrap();
    assert_eq!((reasons(&outcome), kit.database().effects().len()), (vec![Reason::DeliveryLimit], 0));
}

#[tokio::test]
async fn a_crash_that_never_happens_and_wrong_settings_are_errors() {
    let kit = kit_with([1]).await;
    assert!(kit.run(|consumer| consumer).await.unwrap_err().to_string().contains("no handler"));
    kit.crash(Crash::AfterCommit);
    let error = kit.run(|consumer| consumer.on(counting().0)).await.unwrap_err();
    assert!(error.to_string().contains("planned crash AfterCommit"), "{error}");
}

#[tokio::test]
async fn real_io_does_not_time_out() {
    let on_a_thread = async |_: Change| {
        let (done, wait) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(300));
            done.send(())
        });
        Ok(tokio::time::timeout(Duration::from_secs(30), wait).await??)
    };
    let kit = kit_with([1]).await.with_real_io();
    assert_eq!(kit.run(|consumer| consumer.on_external(on_a_thread)).await.unwrap().applied, 1);
}

/// Twenty changes write and then fail once, for an hour, while workers die on both sides of the commit.
macro_rules! commits_each_once {
    ($database:expr, $store:ty) => {{
        let (database, numbers) = ($database, 1..=20);
        sqlx::query("CREATE TABLE changes (number int8)").execute(database.pool()).await.unwrap();
        let kit = kit_with(numbers.clone()).await.with_database(database);
        [Crash::BeforeCommit, Crash::AfterCommit].repeat(2).into_iter().for_each(|moment| kit.crash(moment));
        let handler = async |it: Received<Change>, tx: &mut Tx<$store>| {
            let insert = sqlx::query("INSERT INTO changes VALUES ($1)").bind(it.task.number as i64);
            insert.execute(tx.connection()).await?;
            if it.attempt == 1 { Err(Failure::temporary("not yet")) } else { Ok(()) }
        };
        let outcome = kit.run(|consumer| consumer.retry(Retry::delays([HOUR])).on_tx(handler)).await.unwrap();
        assert_eq!((outcome.applied, outcome.retries, reasons(&outcome)), (20, 20, vec![]));
        assert!(outcome.elapsed > HOUR);
        let rows = sqlx::query_scalar::<_, i64>("SELECT number FROM changes ORDER BY 1");
        let rows = rows.fetch_all(kit.database().pool()).await.unwrap();
        assert_eq!(rows, numbers.map(|number| number as i64).collect::<Vec<_>>());
    }};
}

#[tokio::test]
async fn sqlite_handlers_run_on_virtual_time() {
    commits_each_once!(Sqlite::connect("sqlite::memory:").await.unwrap(), Sqlite);
}

#[tokio::test]
async fn postgres_handlers_run_on_virtual_time() {
    let schema = Schema::new().await;
    commits_each_once!(Postgres::connect(&schema.url).await.unwrap(), Postgres);
    schema.remove().await;
}
