//! The pull interface: its limit, its deadline, and how a delivery goes back.

use std::time::Duration;

use onceq_core::{ErrorKind, Pull, Receiver, Task};
use tokio::time::{Instant, sleep};

use crate::support::{Bench, Change, QUIET, change};

async fn receiver(changes: &[(&str, u64)], pull: Pull) -> (Bench, Receiver) {
    let bench = Bench::new(false).await;
    bench.publish(changes).await;
    let receiver = bench.queue.receiver(pull).await.unwrap();
    (bench, receiver)
}

#[tokio::test(start_paused = true)]
async fn asking_past_the_limit_fails_until_one_is_settled() {
    let (_, receiver) =
        receiver(&[("a", 1), ("a", 2), ("a", 3)], Pull { max_in_flight: 2, ..Pull::default() }).await;
    let mut held = receiver.receive_batch(10).await.unwrap();
    assert_eq!((held.len(), receiver.receive().await.unwrap_err().kind()), (2, ErrorKind::TooManyInFlight));
    held.remove(0).ack().await.unwrap();
    assert_eq!(receiver.receive().await.unwrap().task::<Change>().unwrap().number, 3);
}

#[tokio::test(start_paused = true)]
async fn a_delivery_that_is_released_dropped_or_overdue_comes_again() {
    let (bench, receiver) = receiver(&[("a", 1)], Pull { deadline: 20 * QUIET, ..Pull::default() }).await;
    let first = receiver.receive().await.unwrap();
    assert!(!first.redelivered());
    first.release().await.unwrap();
    drop(receiver.receive().await.unwrap());

    let (overdue, began) = (receiver.receive().await.unwrap(), Instant::now());
    let last = receiver.receive().await.unwrap();
    assert_eq!((last.delivery_count(), began.elapsed()), (4, 20 * QUIET));
    assert_eq!(overdue.ack().await.unwrap_err().kind(), ErrorKind::LeaseLost);
    last.ack().await.unwrap();
    receiver.close().await.unwrap();
    assert_eq!(bench.counts().await.ready, 0);
}

#[tokio::test(start_paused = true)]
async fn a_delayed_message_is_not_handed_out_early() {
    let ((bench, receiver), began) = (receiver(&[], Pull::default()).await, Instant::now());
    let delay = Duration::from_millis(70_500);
    bench.queue.publish(change("late", 1).to_message().unwrap().after(delay)).await.unwrap();
    bench.publish(&[("now", 1)]).await;
    for (effect_key, due) in [("now1", Duration::ZERO), ("late1", delay)] {
        let delivery = receiver.receive().await.unwrap();
        assert_eq!(delivery.message().effect_key, effect_key);
        assert!((due..due + QUIET).contains(&began.elapsed()));
        delivery.ack().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn closing_hands_back_what_is_unsettled_and_ends_a_waiting_call() {
    let (bench, receiver) = receiver(&[("a", 1)], Pull::default()).await;
    let held = receiver.receive().await.unwrap();
    let (waiting, closed) = tokio::join!(receiver.receive(), async {
        sleep(QUIET).await;
        receiver.close().await
    });
    assert_eq!((waiting.unwrap_err().kind(), closed.is_ok()), (ErrorKind::Closed, true));
    assert_eq!((held.ack().await.unwrap_err().kind(), bench.counts().await.ready), (ErrorKind::LeaseLost, 1));
}

#[tokio::test(start_paused = true)]
async fn an_ordered_queue_or_a_limit_of_nothing_is_refused() {
    for (ordered, max_in_flight) in [(true, 1), (false, 0)] {
        let opened =
            Bench::new(ordered).await.queue.receiver(Pull { max_in_flight, ..Pull::default() }).await;
        assert_eq!(opened.unwrap_err().kind(), ErrorKind::Invalid);
    }
}
