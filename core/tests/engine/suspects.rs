//! A suspect runs alone, and only a crash of its own counts against it.

use std::sync::Arc;

use onceq_core::memory::MemoryStore;
use onceq_core::{Error, ErrorKind, Tx};
use parking_lot::Mutex;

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
