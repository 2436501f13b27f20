//! Leases, order, closing, and what a message costs.

use std::collections::HashMap;

use onceq_core::ErrorKind;
use onceq_core::backend::Settlement::{Ack, Release};
use onceq_core::backend::{Backend, Intake, Part};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::relay::Fault;
use crate::rig::*;

const RECEIVE: &str = "ReceiveMessage";
const DELETE: &str = "DeleteMessageBatch";
const HIDE: &str = "ChangeMessageVisibilityBatch";

async fn idle(rig: &Rig) {
    until(async || rig.relay.seen(RECEIVE).last().is_some_and(|poll| poll["WaitTimeSeconds"] == 20)).await;
}

#[tokio::test]
async fn a_message_under_load_costs_at_most_035_requests_and_keys_keep_their_order() {
    const COUNT: u64 = 2000;
    for (ordered, keys) in [(false, 1), (true, 20)] {
        let (rig, queue) = Rig::with_queue(ordered).await;
        let before: u64 = rig.sqs.requests().values().sum();
        rig.publish(&queue, Part::Main, &numbered(COUNT, keys)).await;
        let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
        let mut by_key: HashMap<_, Vec<_>> = HashMap::new();
        for _ in 0..COUNT {
            // One at a time, as from an engine that never gathers.
            let taken = take(&subscription, 1).await;
            settle(&subscription, &taken, Ack).await;
            by_key.entry(numbers(&taken)[0] % keys).or_default().extend(numbers(&taken));
        }
        subscription.close().await.unwrap();

        let requests = rig.sqs.requests();
        assert!(requests.values().sum::<u64>() - before <= COUNT * 35 / 100, "{requests:?}");
        assert!(!ordered || by_key.values().all(|numbers| numbers.is_sorted()));
        let counts = rig.sqs.count(&queue).await.unwrap();
        assert_eq!((counts.ready, counts.in_flight), (0, Some(0)));
        rig.clean_up().await;
    }
}

#[tokio::test]
async fn an_idle_stream_keeps_one_long_poll_and_what_that_brings_gets_its_whole_lease() {
    let (rig, queue) = Rig::with_queue(false).await;
    let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
    assert!(timeout(SECOND * 4, subscription.receive(10)).await.is_err());
    idle(&rig).await;
    assert_eq!(rig.relay.seen(RECEIVE).len(), 2);

    rig.publish(&queue, Part::Main, &numbered(1, 1)).await;
    let taken = take(&subscription, 1).await;
    assert_eq!(rig.relay.batches(HIDE)[0][0]["VisibilityTimeout"], 600);
    settle(&subscription, &taken, Ack).await;
    until(async || rig.sqs.count(&queue).await.unwrap().in_flight == Some(0)).await;
    rig.clean_up().await;
}

#[tokio::test]
async fn fetching_stays_within_the_limits_of_count_and_bytes() {
    let (rig, queue) = Rig::with_queue(false).await;
    let large: Vec<_> = (0..30).map(|_| message("x".repeat(100_000)).into()).collect();
    rig.publish(&queue, Part::Main, &large).await;
    let by_count = Intake { max_messages: 13, ..intake(Part::Main) };
    let by_bytes = Intake { max_bytes: 250_000, ..intake(Part::Main) };
    for (intake, handed_out, most) in [(by_count, 13, 13), (by_bytes, 1, 3)] {
        let subscription = rig.subscribe(&queue, intake).await;
        take(&subscription, handed_out).await;
        sleep(SECOND).await;
        assert!(rig.sqs.count(&queue).await.unwrap().in_flight <= Some(most));
        subscription.close().await.unwrap();
    }
    rig.clean_up().await;
}

#[tokio::test]
async fn renewal_keeps_running_and_buffered_messages_and_spares_fresh_ones() {
    let (rig, queue) = Rig::with_queue(false).await;
    rig.publish(&queue, Part::Main, &numbered(10, 1)).await;
    let subscription = rig.subscribe(&queue, leased(8)).await;
    let mut taken = take(&subscription, 1).await;
    subscription.renew().await.unwrap();
    assert!(rig.relay.seen(HIDE).is_empty());
    for _ in 0..6 {
        sleep(SECOND * 2).await;
        subscription.renew().await.unwrap();
    }
    taken.extend(take(&subscription, 9).await);
    assert!(taken.iter().all(|incoming| incoming.delivery_count == 1 && !incoming.lease.is_cancelled()));
    assert!(rig.relay.batches(HIDE).iter().all(|entries| entries.len() == 10));
    rig.clean_up().await;
}

#[tokio::test]
async fn a_lease_that_runs_out_is_cancelled_and_its_acknowledgement_ignored() {
    let (rig, queue) = Rig::with_queue(true).await;
    rig.publish(&queue, Part::Main, &numbered(3, 1)).await;
    let subscription = rig.subscribe(&queue, leased(4)).await;
    let stale = take(&subscription, 1).await;
    soon(stale[0].lease.cancelled()).await;
    settle(&subscription, &stale, Ack).await;

    let again = take(&subscription, 3).await;
    assert_eq!(numbers(&again), [0, 1, 2]);
    assert!(again.iter().all(|incoming| incoming.delivery_count > 1));
    assert!(rig.relay.seen(DELETE).is_empty());
    rig.clean_up().await;
}

#[tokio::test]
async fn a_frozen_process_hands_out_nothing_from_its_buffer() {
    let (rig, queue) = Rig::with_queue(true).await;
    rig.publish(&queue, Part::Main, &numbered(3, 1)).await;
    let subscription = rig.subscribe(&queue, leased(4)).await;
    let stale = take(&subscription, 1).await;
    // The test's runtime has one thread, so this stops the subscription's task too.
    std::thread::sleep(SECOND * 5);
    let again = take(&subscription, 1).await;
    assert!(stale[0].lease.is_cancelled());
    assert_eq!((numbers(&again), again[0].delivery_count), (vec![0], 2));
    rig.clean_up().await;
}

#[tokio::test]
async fn a_reply_that_outlasts_its_lease_is_not_handed_out() {
    let (rig, queue) = Rig::with_queue(true).await;
    rig.publish(&queue, Part::Main, &numbered(2, 1)).await;
    rig.relay.play(RECEIVE, [Fault::DelayReply(SECOND * 8)]);
    let slow = rig.subscribe(&queue, leased(2)).await;
    let slow = tokio::spawn(async move { slow.receive(10).await });
    until(async || rig.sqs.count(&queue).await.unwrap().in_flight == Some(2)).await;

    let other = rig.subscribe(&queue, Intake { max_messages: 2, ..intake(Part::Main) }).await;
    assert_eq!(numbers(&take(&other, 2).await), [0, 1]);
    rig.publish(&queue, Part::Main, &[message("").in_sequence("other", 9).into()]).await;
    assert_eq!(numbers(&soon(slow).await.unwrap().unwrap()), [9]);
    rig.clean_up().await;
}

#[tokio::test]
async fn a_refused_renewal_loses_that_message_and_its_followers_only() {
    let (rig, queue) = Rig::with_queue(true).await;
    rig.publish(&queue, Part::Main, &numbered(6, 2)).await;
    let subscription = rig.subscribe(&queue, leased(12)).await;
    let taken = take(&subscription, 6).await;
    let place = numbers(&taken).iter().position(|number| *number == 2).unwrap();
    rig.relay.play(HIDE, [Fault::FailEntry(place, "ReceiptHandleIsInvalid", true)]);
    until(async || subscription.renew().await.is_ok() && !rig.relay.seen(HIDE).is_empty()).await;
    let lost: Vec<_> = taken.into_iter().filter(|incoming| incoming.lease.is_cancelled()).collect();
    assert_eq!(numbers(&lost), [2, 4]);
    rig.clean_up().await;
}

#[tokio::test]
async fn a_release_on_fifo_takes_its_followers_back_in_order() {
    let (rig, queue) = Rig::with_queue(true).await;
    rig.publish(&queue, Part::Main, &numbered(5, 1)).await;
    let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
    let taken = take(&subscription, 3).await;
    subscription.settle(&[(taken[1].tag, Release), (taken[0].tag, Ack)]).await.unwrap();
    assert!(taken[2].lease.is_cancelled());
    let mut again = Vec::new();
    while again.len() < 4 {
        again.extend(take(&subscription, 1).await);
        settle(&subscription, &again[again.len() - 1..], Ack).await;
    }
    assert_eq!(numbers(&again), [1, 2, 3, 4]);
    rig.clean_up().await;
}

#[tokio::test]
async fn closing_or_dropping_deletes_what_is_done_and_hands_back_the_rest() {
    for by_close in [true, false] {
        let (rig, queue) = Rig::with_queue(false).await;
        rig.publish(&queue, Part::Main, &numbered(25, 1)).await;
        let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
        let taken = take(&subscription, 5).await;
        settle(&subscription, &taken[..3], Ack).await;
        let handed_back = async || {
            let counts = rig.sqs.count(&queue).await.unwrap();
            (counts.ready, counts.in_flight) == (22, Some(0))
        };
        if by_close {
            subscription.close().await.unwrap();
            subscription.close().await.unwrap();
            assert!(handed_back().await);
        }
        drop(subscription);
        until(handed_back).await;
        assert!(taken[4].lease.is_cancelled());
        let again = take(&rig.subscribe(&queue, intake(Part::Main)).await, 22).await;
        assert_eq!(again.iter().map(|incoming| incoming.delivery_count).max(), Some(2));
        rig.clean_up().await;
    }
}

#[tokio::test]
async fn a_long_poll_neither_delays_close_nor_strands_what_it_takes_afterwards() {
    let (rig, queue) = Rig::with_queue(false).await;
    let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
    tokio::select! {
        result = subscription.receive(10) => panic!("{result:?}"),
        () = idle(&rig) => subscription.close().await.unwrap(),
    }
    rig.publish(&queue, Part::Main, &numbered(1, 1)).await;
    until(async || rig.relay.batches(HIDE).concat().iter().any(|entry| entry["VisibilityTimeout"] == 0))
        .await;
    // Had the process ended instead, this is how long the message would have been hidden.
    assert_eq!(rig.relay.seen(RECEIVE)[1]["VisibilityTimeout"], 5);
    take(&rig.subscribe(&queue, intake(Part::Main)).await, 1).await;
    rig.clean_up().await;
}

#[tokio::test]
async fn a_failed_delete_ends_the_subscription_and_close_tries_it_again() {
    let (rig, queue) = Rig::with_queue(false).await;
    rig.publish(&queue, Part::Main, &numbered(2, 1)).await;
    let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
    rig.relay.play(DELETE, [Fault::error(403, "AccessDenied", "")]);
    settle(&subscription, &take(&subscription, 2).await, Ack).await;
    assert_eq!(soon(subscription.receive(1)).await.unwrap_err().kind(), ErrorKind::Denied);
    subscription.close().await.unwrap();
    assert_eq!(rig.sqs.count(&queue).await.unwrap().in_flight, Some(0));

    rig.publish(&queue, Part::Main, &numbered(1, 1)).await;
    let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
    rig.relay.play(DELETE, [Fault::Silence]);
    settle(&subscription, &take(&subscription, 1).await, Ack).await;
    assert_eq!(subscription.close().await.unwrap_err().kind(), ErrorKind::Unavailable);
    rig.clean_up().await;
}

#[tokio::test]
async fn a_queue_deleted_under_a_long_poll_is_not_found() {
    let (rig, queue) = Rig::with_queue(false).await;
    let subscription = rig.subscribe(&queue, intake(Part::Main)).await;
    let delete = async {
        idle(&rig).await;
        rig.sqs.delete(&queue).await.unwrap();
    };
    let (received, ()) = tokio::join!(soon(subscription.receive(1)), delete);
    assert_eq!(received.unwrap_err().kind(), ErrorKind::NotFound);
    subscription.close().await.unwrap();
}

#[tokio::test]
async fn review_is_taken_on_demand_and_a_false_empty_reply_does_not_end_it() {
    let (rig, queue) = Rig::with_queue(false).await;
    rig.publish(&queue, Part::Review, &numbered(25, 1)).await;
    let review = rig.subscribe(&queue, Intake { max_messages: 1, ..intake(Part::Review) }).await;
    for _ in 0..2 {
        rig.relay.play(RECEIVE, [Fault::Answer(200, json!({}))]);
        let mut taken = take(&review, 3).await;
        assert_eq!(rig.sqs.count(&queue).await.unwrap().review, 22);
        taken.extend(take(&review, 22).await);
        assert!(review.receive(10).await.unwrap().is_empty());
        settle(&review, &taken, Release).await;
    }
    assert!(rig.relay.seen(RECEIVE).iter().all(|poll| poll["WaitTimeSeconds"].as_u64() > Some(0)));
    rig.clean_up().await;
}

#[tokio::test]
async fn a_cancelled_receive_leaves_its_messages_to_the_next() {
    let (rig, queue) = Rig::with_queue(false).await;
    rig.publish(&queue, Part::Isolation, &numbered(2, 1)).await;
    let isolation = rig.subscribe(&queue, intake(Part::Isolation)).await;
    rig.relay.play(RECEIVE, [Fault::DelayReply(SECOND)]);
    assert!(timeout(SECOND / 2, isolation.receive(1)).await.is_err());
    assert_eq!(take(&isolation, 1).await[0].delivery_count, 1);
    assert_eq!(rig.sqs.count(&queue).await.unwrap().isolated, 1);
    rig.clean_up().await;
}

#[tokio::test]
async fn a_suspect_is_taken_only_after_earlier_acknowledgements_have_left() {
    let (rig, queue) = Rig::with_queue(false).await;
    rig.publish(&queue, Part::Main, &numbered(2, 1)).await;
    rig.publish(&queue, Part::Isolation, &numbered(2, 1)).await;
    let main = rig.subscribe(&queue, Intake { max_messages: 2, ..intake(Part::Main) }).await;
    let isolation = rig.subscribe(&queue, intake(Part::Isolation)).await;
    settle(&main, &take(&main, 2).await[..1], Ack).await;
    let suspect = take(&isolation, 1).await;
    assert_eq!(rig.relay.seen(DELETE).len(), 1);

    rig.relay.play(DELETE, [Fault::error(500, "InternalError", "")]);
    settle(&isolation, &suspect, Ack).await;
    take(&isolation, 1).await;
    assert_eq!(rig.relay.seen(DELETE).len(), 3);
    rig.clean_up().await;
}
