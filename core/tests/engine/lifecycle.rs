//! How a consumer starts and stops.

use std::sync::Arc;

use onceq_core::memory::MemoryStore;
use onceq_core::{Consumer, ErrorKind, Retry, Tx};
use tokio::time::{Instant, sleep};

use crate::support::{Bench, Change, QUIET, apply};
use crate::tap::Tap;

#[tokio::test(start_paused = true)]
#[should_panic = "a bug in the backend"]
async fn a_panic_in_the_intake_is_no_silent_stall() {
    let bench = Bench::on(Arc::new(Tap { panics_on_subscribe: true, ..Tap::default() }), false).await;
    let _ = bench.plain().on(async |_: Change| Ok(())).run_until(sleep(QUIET)).await;
}

#[tokio::test(start_paused = true)]
async fn settings_that_cannot_keep_the_contract_are_refused_by_name() {
    let (bench, ordered) = (Bench::new(false).await, Bench::new(true).await);
    let fine = || bench.stored().on_tx(apply);
    let cases: [(Consumer<MemoryStore>, &str); 11] = [
        (bench.stored(), "no handler"),
        (fine().on_tx(apply), "two handlers take account.change"),
        (fine().concurrency(0), "concurrency"),
        (fine().concurrency(usize::MAX), "concurrency"),
        (fine().max_in_flight(0), "max_in_flight"),
        (fine().max_bytes(0), "max_bytes"),
        (fine().batch_size(0), "batch_size"),
        (fine().retry(Retry::default().max_attempts(0)), "max_attempts"),
        (fine().delivery_limit(2), "delivery limit"),
        (fine().lease(QUIET / 4), "lease"),
        (ordered.stored().on(async |_: Change| Ok(())), "an ordered queue needs"),
    ];
    for (consumer, cause) in cases {
        let error = consumer.run_until(async {}).await.unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::Invalid && text.contains("changes") && text.contains(cause),
            "{text}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_lets_handlers_finish_then_cancels_and_hands_back_the_rest() {
    let (bench, began) = (Bench::new(false).await, Instant::now());
    bench.publish(&[("quick", 2), ("slow", 100), ("unstarted", 1)]).await;
    let handler = async |change: Change, tx: &mut Tx<MemoryStore>| {
        let time = QUIET * change.number as u32;
        apply(change, tx).await?;
        sleep(time).await;
        Ok(())
    };
    let consumer = bench.stored().concurrency(2).grace(5 * QUIET).on_tx(handler);
    let monitor = consumer.monitor();
    let (stats, ()) = tokio::join!(consumer.run_until(sleep(QUIET)), async {
        sleep(3 * QUIET).await;
        assert_eq!(monitor.health().to_string(), "changes: shutting down");
    });
    let (stats, counts) = (stats.unwrap(), bench.counts().await);
    assert_eq!((began.elapsed(), bench.store.effects()), (6 * QUIET, vec!["quick2".into()]));
    assert_eq!((stats.in_flight, stats.reviews, counts.ready, counts.in_flight), (0, 0, 2, Some(0)));
}

#[tokio::test(start_paused = true)]
async fn closing_the_bus_ends_its_consumer_with_an_error() {
    let bench = Bench::new(false).await;
    let (ended, ()) = tokio::join!(bench.stored().on_tx(apply).run_until(sleep(10 * QUIET)), async {
        sleep(QUIET).await;
        bench.queue.bus().close().await;
    });
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Closed);
}
