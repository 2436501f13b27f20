//! Delay steps, isolation and review.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use onceq_core::backend::{Intake, LADDER, Part};
use parking_lot::Mutex;
use rdkafka::admin::AdminOptions;

use crate::rig::*;

#[tokio::test]
async fn a_long_wait_does_not_hold_up_a_short_one() {
    let rig = Rig::new("partitions=1").await;
    let sub = rig.subscribe_with(Intake { waits_on_broker: true, ..intake() }).await;
    rig.publish(Part::Delay(LADDER[7]), 9..10).await;
    for (step, wait) in LADDER.into_iter().enumerate().take(2) {
        let start = Instant::now();
        rig.publish(Part::Delay(wait), step..step + 1).await;
        let taken = take(&sub, 1).await;
        // A record's timestamp is in whole milliseconds.
        assert!(start.elapsed() + Duration::from_millis(1) >= wait);
        assert_eq!(counted(&taken), [(step, 1)].into());
        ack(&sub, &taken).await;
    }
    sub.close().await.unwrap();
    assert_eq!(rig.counts().await.delayed, 1);
    rig.end().await;
}

#[tokio::test]
async fn a_consumer_with_a_store_drains_the_steps_that_others_left() {
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Delay(LADDER[0]), 0..300).await;
    assert_eq!(rig.counts().await.delayed, 300);
    let first = rig.subscribe(Part::Main).await;
    ack(&first, &take(&first, 100).await[1..]).await;
    let second = rig.subscribe(Part::Main).await;
    first.close().await.unwrap();
    let rest = counted(&take(&second, 201).await);
    assert_eq!(rest, [(0, 2)].into_iter().chain((100..300).map(|number| (number, 1))).collect());
    rig.end().await;
}

#[tokio::test]
async fn review_is_browsed_to_its_end_any_number_of_times() {
    let rig = Rig::new("partitions=1").await;
    let early = rig.subscribe(Part::Review).await;
    assert!(soon(early.receive(1)).await.unwrap().is_empty());
    rig.publish(Part::Review, 0..3000).await;
    for (count, sub) in [(1, early), (2, rig.subscribe(Part::Review).await)] {
        assert_eq!(counted(&take(&sub, 3000).await), (0..3000).map(|number| (number, count)).collect());
        assert!(soon(sub.receive(1)).await.unwrap().is_empty());
        sub.close().await.unwrap();
    }
    assert_eq!(rig.counts().await.review, 3000);
    rig.end().await;
}

#[tokio::test]
async fn isolation_counts_only_what_receive_returned() {
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Isolation, 0..3).await;
    let sub = rig.subscribe(Part::Isolation).await;
    take(&sub, 1).await;
    assert!(sub.receive(2).now_or_never().is_none());
    sub.close().await.unwrap();
    let sub = rig.subscribe(Part::Isolation).await;
    assert_eq!(counted(&take(&sub, 3).await), [(0, 2), (1, 1), (2, 1)].into());
    rig.publish(Part::Isolation, 3..4).await;
    assert_eq!(counted(&take(&sub, 1).await), [(3, 1)].into());
    rig.end().await;
}

#[tokio::test]
async fn a_held_part_is_empty_for_others_until_its_holder_leaves() {
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Isolation, 0..2).await;
    let (holder, other) = (rig.subscribe(Part::Isolation).await, rig.subscribe(Part::Isolation).await);
    let held = take(&holder, 1).await;
    for _ in 0..3 {
        assert!(soon(other.receive(1)).await.unwrap().is_empty());
    }
    assert!(!held[0].lease.is_cancelled());
    ack(&holder, &held).await;
    assert_eq!(rig.counts().await.isolated, 1);
    holder.close().await.unwrap();
    assert_eq!(counted(&take(&other, 1).await), [(1, 1)].into());
    rig.end().await;
}

#[tokio::test]
async fn takers_in_turn_get_each_message_once() {
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Isolation, 0..12).await;
    let done = Mutex::new(Vec::new());
    let work = async |_| {
        while done.lock().len() < 12 {
            let sub = rig.subscribe(Part::Isolation).await;
            let taken = sub.receive(1).await.unwrap();
            ack(&sub, &taken).await;
            done.lock().extend(counted(&taken));
            sub.close().await.unwrap();
        }
    };
    soon(join_all((0..3).map(work))).await;
    assert_eq!(done.into_inner(), Vec::from_iter((0..12).map(|number| (number, 1))));
    rig.end().await;
}

#[tokio::test]
async fn decided_records_stay_gone_when_the_group_s_commits_expire() {
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Review, 0..3).await;
    let sub = rig.subscribe(Part::Review).await;
    ack(&sub, &take(&sub, 2).await).await;
    sub.close().await.unwrap();
    let group = rig.queue.name(Part::Review);
    admin().0.delete_groups(&[&group], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    assert_eq!(number(&take(&rig.subscribe(Part::Review).await, 1).await[0]), 2);
    rig.end().await;
}
