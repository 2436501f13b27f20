//! A suspect runs alone, and only a crash of its own counts against it.

use std::sync::Arc;

use onceq_core::memory::MemoryStore;
use onceq_core::{Error, ErrorKind, Tx};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::support::{Bench, Change, QUIET};
use crate::tap::Tap;

#[tokio::test(start_paused = true)]
async fn nothing_runs_between_the_setback_of_a_suspect_and_its_outcome() {
    let bench = Bench::new(false).await;
    bench.publish(&[("a", 1), ("b", 1)]).await;
    bench.crash_twice().await;
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    let handler = async move |change: Change, tx: &mut Tx<MemoryStore>| {
        tx.connection();
        seen.lock().push(change.account);
        if seen.lock().len() == 1 { Err(Error::new(ErrorKind::Contended, "deadlock").into()) } else { Ok(()) }
    };
    bench.stored().on_tx(handler).run_until_idle(QUIET).await.unwrap();
    assert_eq!(*calls.lock(), ["a", "a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_suspect_does_not_start_while_its_crash_would_leave_two_copies() {
    let bench = Bench::on(Arc::new(Tap { confirm_time: 2 * QUIET, ..Tap::default() }), false).await;
    bench.publish(&[("a", 1)]).await;
    bench.crash_twice().await;
    let seen = bench.clone();
    let handler = async move |_: Change| match seen.counts().await.in_flight {
        Some(1) => Ok(()),
        unsettled => Err(format!("{unsettled:?} copies are unsettled").into()),
    };
    let stats = bench.plain().on(handler).run_until_idle(QUIET).await.unwrap();
    assert_eq!((stats.applied, stats.reviews), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_does_not_count_as_the_crash_of_a_suspect() {
    let bench = Bench::new(false).await;
    bench.publish(&[("a", 1)]).await;
    bench.crash_twice().await;
    bench.publish(&[("slow", 1)]).await;
    let handler = async |_: Change| {
        sleep(QUIET).await;
        Ok(())
    };
    let consumer = || bench.stored().delivery_limit(3).on(handler);
    // While the suspect waits for the slow one, a lock is taken that holds up the record of its start.
    let meddle = async {
        sleep(QUIET / 2).await;
        let _lock = bench.lock("a1").await;
        sleep(2 * QUIET).await;
    };
    let (stopped, ()) = tokio::join!(consumer().run_until(sleep(2 * QUIET)), meddle);
    let (stopped, next) = (stopped.unwrap(), consumer().run_until_idle(QUIET).await.unwrap());
    assert_eq!((stopped.applied + next.applied, next.reviews), (2, 0));
}
