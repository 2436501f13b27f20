//! A message that waits holds up no other, and waits no longer than it must.

use std::sync::Arc;

use onceq_core::memory::MemoryStore;
use onceq_core::store::Store;
use onceq_core::{Task, Tx};
use tokio::time::{Instant, sleep};

use crate::support::{Bench, Change, QUIET, apply, change};
use crate::tap::Tap;

#[tokio::test(start_paused = true)]
async fn one_locked_message_does_not_keep_others_from_being_recorded() {
    let bench = Bench::new(false).await;
    bench.publish(&[("a", 1), ("b", 1), ("c", 1)]).await;
    bench.crash_twice().await;
    let _frozen = bench.lock("b1").await;
    bench.stored().on_tx(apply).run_until(sleep(30 * QUIET)).await.unwrap();
    assert_eq!(bench.store.effects(), ["a1", "c1"]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_in_the_process_frees_the_window_when_its_delivery_is_lost() {
    let mut tap = Tap::default();
    tap.capabilities.delays = false;
    let (broker, bench) = (tap.broker.clone(), Bench::on(Arc::new(tap), false).await);
    bench.queue.publish(change("a", 1).to_message().unwrap().after(100 * QUIET)).await.unwrap();
    let disturb = async {
        sleep(QUIET).await;
        broker.drop_connections();
        bench.publish(&[("b", 1)]).await;
        sleep(QUIET).await;
    };
    let consumer = bench.plain().max_in_flight(2).on(async |_: Change| Ok(()));
    assert_eq!(consumer.run_until(disturb).await.unwrap().applied, 1);
}

#[tokio::test(start_paused = true)]
async fn a_delay_runs_while_its_message_is_behind_another() {
    let (bench, began) = (Bench::new(true).await, Instant::now());
    bench.publish(&[("a", 1)]).await;
    bench.queue.publish(change("a", 2).to_message().unwrap().after(30 * QUIET)).await.unwrap();
    let handler = async move |change: Change, tx: &mut Tx<MemoryStore>| {
        tx.connection().write(format!("{} at {}s", change.number, began.elapsed().as_secs()));
        sleep(20 * QUIET).await;
        Ok(())
    };
    bench.stored().on_tx(handler).run_until_idle(QUIET).await.unwrap();
    assert_eq!(bench.store.effects(), ["1 at 0s", "2 at 60s"]);
}

#[tokio::test(start_paused = true)]
async fn a_key_in_review_with_100_000_followers_holds_up_no_other_and_keeps_the_window() {
    const FOLLOWERS: u64 = 100_000;
    const WINDOW: u64 = 500;
    let bench = Bench::new(true).await;
    // The other keys are spread among the followers, and some share their shard.
    let others = |number| (number % 1000 == 1).then(|| change(&format!("other-{number}-"), 1));
    let changes: Vec<_> =
        (1..=FOLLOWERS + 1).flat_map(|n| [Some(change("a", n)), others(n)]).flatten().collect();
    bench.queue.publish_all(&changes).await;

    let consumer = bench.stored().max_in_flight(WINDOW as usize);
    let (monitor, seen) = (consumer.monitor(), bench.clone());
    let handler = async move |change: Change, tx: &mut Tx<MemoryStore>| {
        assert!(monitor.stats().in_flight <= WINDOW && seen.counts().await.in_flight <= Some(WINDOW));
        if change.account == "a" { Err("no".into()) } else { apply(change, tx).await }
    };
    let stats = consumer.on_tx(handler).run_until_idle(QUIET).await.unwrap();
    assert_eq!((stats.applied, stats.reviews, stats.waits), (101, 1, FOLLOWERS));
    let backlog = bench.store.backlog(None).await.unwrap().remove(0);
    assert_eq!((backlog.behind, backlog.blocked_keys, bench.counts().await.ready), (FOLLOWERS, 1, 0));
}
