//! The publisher gathers batches with no timer, and keeps a key's order through failures.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use onceq_core::{Error, ErrorKind, Result, Task};
use tokio::time::{Instant, sleep};

use crate::support::{Bench, Change, change};
use crate::tap::Tap;

const TRIP: Duration = Duration::from_millis(100);

async fn tapped(ordered: bool, edit: impl FnOnce(&mut Tap)) -> (Arc<Tap>, Bench) {
    let mut tap = Tap { confirm_time: TRIP, ..Tap::default() };
    edit(&mut tap);
    let tap = Arc::new(tap);
    (tap.clone(), Bench::on(tap, ordered).await)
}

fn two_keys() -> [Change; 5] {
    [change("a", 1), change("a", 2), change("b", 1), change("a", 3), change("b", 2)]
}

fn kinds(results: Vec<Result<String>>) -> Vec<Option<ErrorKind>> {
    results.into_iter().map(|result| result.err().map(|error| error.kind())).collect()
}

#[tokio::test(start_paused = true)]
async fn the_first_message_goes_at_once_and_the_next_gather() {
    let ((tap, bench), began) =
        (tapped(false, |tap| tap.capabilities.publish_batch = 4).await, Instant::now());
    let publish = async |number: u32| {
        sleep(TRIP / 10 * number).await;
        bench.publish(&[("a", number.into())]).await;
    };
    join_all((0..7).map(publish)).await;
    assert_eq!(*tap.batches.lock(), [&["a0"][..], &["a1", "a2", "a3", "a4"], &["a5", "a6"]]);
    assert_eq!(began.elapsed(), 3 * TRIP);
}

#[tokio::test(start_paused = true)]
async fn without_the_prefix_promise_a_key_has_one_message_unconfirmed() {
    let (tap, bench) = tapped(true, |tap| tap.capabilities.prefix_publish = false).await;
    assert_eq!(kinds(bench.queue.publish_all(&two_keys()).await), [None; 5]);
    assert_eq!(*tap.batches.lock(), [&["a1", "b1"][..], &["a2", "b2"], &["a3"]]);
}

#[tokio::test(start_paused = true)]
async fn a_failure_fails_its_followers_and_no_other_key() {
    for (ordered, prefix) in [(true, true), (true, false), (false, true)] {
        let (_, bench) = tapped(ordered, |tap| {
            (tap.capabilities.prefix_publish, tap.capabilities.publish_batch) = (prefix, 1);
            tap.refuses = Some(("a2", Error::new(ErrorKind::Denied, "no")));
        })
        .await;
        let follower = ordered.then_some(ErrorKind::Refused);
        let results = kinds(bench.queue.publish_all(&two_keys()).await);
        assert_eq!(results, [None, Some(ErrorKind::Denied), None, follower, None]);
        assert_eq!(bench.counts().await.ready, 4 - u64::from(ordered));
        bench.publish(&[("a", 3)]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_refused_unsent_fails_its_followers_too() {
    let mut messages = two_keys().map(|change| change.to_message().unwrap());
    messages[1].body = vec![0; 16 << 20].into();
    let results = kinds(Bench::new(true).await.queue.publish_all(messages).await);
    assert_eq!(results, [None, Some(ErrorKind::TooLarge), None, Some(ErrorKind::Refused), None]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_again_only_if_it_cannot_have_arrived() {
    let away = Error::unavailable("away");
    for (error, tries) in [(away.clone(), 10..25), (away.in_doubt(), 1..2)] {
        let (tap, bench) = tapped(false, |tap| tap.refuses = Some(("a1", error.clone()))).await;
        let seen = bench.queue.publish(&change("a", 1)).await.unwrap_err();
        assert_eq!(seen.may_have_arrived(), error.may_have_arrived(), "{seen}");
        assert!(tries.contains(&tap.batches.lock().len()), "{:?}", tap.batches);
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_broker_costs_all_who_wait_one_timeout() {
    let silence = |tap: &mut Tap| (tap.confirm_time, tap.capabilities.publish_batch) = (10_000 * TRIP, 1);
    let ((_, bench), began) = (tapped(false, silence).await, Instant::now());
    let results = bench.queue.publish_all(&two_keys()).await;
    let in_doubt: Vec<_> = results.into_iter().map(|result| result.unwrap_err().may_have_arrived()).collect();
    assert_eq!((in_doubt, began.elapsed().as_secs()), (vec![true, false, false, false, false], 30));
}
