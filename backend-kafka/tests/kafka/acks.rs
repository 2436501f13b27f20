//! Acknowledgements in any order, the mark, and delivery counts.

use std::process::{Command, Stdio};
use std::time::Duration;

use onceq_core::backend::{Address, Backend, Intake, Part, Settlement};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use tokio::time::timeout;

use crate::rig::*;

#[tokio::test]
async fn a_clean_close_counts_exactly_what_was_handed_out() {
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Main, 0..8).await;
    for (expected, acked) in [
        (&[(0, 1), (1, 1), (2, 1), (3, 1), (4, 1)][..], &[1, 3][..]),
        (&[(0, 2), (2, 2)], &[2]),
        (&[(0, 3), (4, 2), (5, 1), (6, 1), (7, 1)], &[0, 4, 5, 6, 7]),
    ] {
        let sub = rig.subscribe(Part::Main).await;
        let taken = take(&sub, expected.len()).await;
        assert_eq!(Vec::from_iter(counted(&taken)), expected);
        ack(&sub, taken.iter().rev().filter(|delivery| acked.contains(&number(delivery)))).await;
        sub.close().await.unwrap();
        sub.close().await.unwrap();
        assert!(taken[0].lease.is_cancelled());
    }
    rig.publish(Part::Main, 8..9).await;
    assert_eq!(counted(&take(&rig.subscribe(Part::Main).await, 1).await), [(8, 1)].into());
    rig.end().await;
}

/// The test runs itself as the worker that dies.
#[tokio::test]
async fn counts_survive_crashes_and_the_mark_stays_near() {
    const NAMESPACE: &str = "ONCEQ_KAFKA_CRASH_IN";
    let small = Intake { max_messages: 10, lease: Duration::from_secs(3), ..intake() };
    if let Ok(namespace) = std::env::var(NAMESPACE) {
        let rig = Rig { queue: Address::new(&namespace, "jobs").unwrap(), ..Rig::without_queue("").await };
        let (isolation, main) = (Intake { part: Part::Isolation, ..small.clone() }, small);
        let (isolation, main) = tokio::join!(rig.subscribe_with(isolation), rig.subscribe_with(main));
        let (_suspect, taken) = tokio::join!(take(&isolation, 1), take(&main, 3));
        let before = rig.counts().await.ready;
        ack(&main, &taken[1..2]).await;
        rig.until(|counts| counts.ready < before).await;
        std::process::exit(9);
    }
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Main, 0..50).await;
    rig.publish(Part::Isolation, 0..2).await;
    for _ in 0..2 {
        let mut worker = Command::new(std::env::current_exe().unwrap());
        worker.args(["--exact", "acks::counts_survive_crashes_and_the_mark_stays_near", "--nocapture"]);
        let status = worker.env(NAMESPACE, rig.queue.namespace()).stdout(Stdio::null()).status().unwrap();
        assert_eq!(status.code(), Some(9));
    }
    let counts = counted(&take(&rig.subscribe(Part::Main).await, 48).await);
    assert_eq!([0, 1, 2, 3].map(|number| counts.get(&number).copied()), [Some(3), None, None, Some(3)]);
    assert!(counts.range(15..).all(|(_, count)| *count == 1), "{counts:?}");
    assert_eq!(counted(&take(&rig.subscribe(Part::Isolation).await, 2).await), [(0, 3), (1, 1)].into());
    rig.end().await;
}

#[tokio::test]
async fn a_straggler_holds_up_nothing() {
    const ALL: usize = 200_000;
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Main, 0..ALL).await;
    let sub = rig.subscribe(Part::Main).await;
    take(&sub, 1).await;
    for _ in 0..(ALL - 1).div_ceil(199) - 1 {
        ack(&sub, &take(&sub, 199).await).await;
    }
    let left = 1 + (ALL - 1) % 199;
    rig.until(|counts| counts.ready == left as u64).await;
    sub.close().await.unwrap();
    let counts = counted(&take(&rig.subscribe(Part::Main).await, left).await);
    assert_eq!(counts, [(0, 2)].into_iter().chain((ALL - left + 1..ALL).map(|number| (number, 1))).collect());
    rig.end().await;
}

#[tokio::test]
async fn a_crowded_map_pauses_its_partition_and_loses_no_ack() {
    const ALL: usize = 20_000;
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Main, 0..ALL).await;
    let sub = rig.subscribe(Part::Main).await;
    let (mut held, mut seen) = (take(&sub, 1).await, 1);
    // The map is not crowded before 6,000 offsets, so until then silence is only a slow machine.
    let patience = |seen| if seen < 6000 { PATIENCE } else { Duration::from_secs(2) };
    while let Ok(batch) = timeout(patience(seen), sub.receive(100)).await {
        let (odd, even): (Vec<_>, Vec<_>) = batch.unwrap().into_iter().partition(|d| number(d) % 2 == 1);
        seen += odd.len() + even.len();
        ack(&sub, &odd).await;
        held.extend(even);
    }
    assert!((6000..ALL).contains(&seen), "{seen}");
    rig.until(|counts| counts.ready == (ALL - seen + held.len()) as u64).await;
    ack(&sub, &held).await;
    assert_eq!(number(&take(&sub, 1).await[0]), seen);
    rig.end().await;
}

#[tokio::test]
async fn a_release_comes_again_with_a_higher_count() {
    for part in [Part::Main, Part::Review] {
        let rig = Rig::new("partitions=1").await;
        rig.publish(part, 0..1).await;
        let sub = rig.subscribe(part).await;
        let mut tags = Vec::new();
        for count in 1..=3 {
            let taken = take(&sub, 1).await;
            assert_eq!(counted(&taken), [(0, count)].into());
            // A tag that was settled names nothing any more.
            sub.settle(&tags).await.unwrap();
            settle(&sub, Settlement::Release, &taken).await;
            tags.push((taken[0].tag, Settlement::Ack));
        }
        sub.close().await.unwrap();
        assert_eq!(counted(&take(&rig.subscribe(part).await, 1).await), [(0, 4)].into());
        rig.end().await;
    }
}

#[tokio::test]
async fn an_ordered_release_never_comes_after_its_followers() {
    let mut rig = Rig::without_queue("").await;
    rig.queue.ordered = true;
    let rig = rig.created().await;
    rig.send(Part::Main, (0..3).map(|number| numbered(number).in_sequence("key", None))).await;
    let sub = rig.subscribe(Part::Main).await;
    settle(&sub, Settlement::Release, &take(&sub, 2).await[..1]).await;
    assert_eq!(number(&take(&sub, 1).await[0]), 2);
    drop(sub);
    let again = take(&rig.subscribe(Part::Main).await, 3).await;
    assert_eq!(Vec::from_iter(again.iter().map(|d| (number(d), d.delivery_count))), [(0, 2), (1, 2), (2, 2)]);
    rig.end().await;
}

#[tokio::test]
async fn another_program_s_commit_is_respected() {
    let rig = Rig::new("partitions=1").await;
    rig.publish(Part::Main, 0..3).await;
    let mut offsets = TopicPartitionList::new();
    let mut entry = offsets.add_partition(&rig.topic(), 0);
    entry.set_offset(Offset::Offset(2)).unwrap();
    entry.set_metadata("onceq1:☃:2:not a map");
    let stranger: BaseConsumer = plain(&[("group.id", &rig.topic())]);
    stranger.commit(&offsets, CommitMode::Sync).unwrap();
    assert_eq!(rig.kafka.count(&rig.queue).await.unwrap().ready, 1);
    assert_eq!(counted(&take(&rig.subscribe(Part::Main).await, 1).await), [(2, 1)].into());
    rig.end().await;
}
