//! Order per key. The checker judges it, so these scenarios only have to make it hard.

use super::words::*;
use crate::dialect::kafka;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("retry-keeps-order", retry_keeps_order, &[Order])
            .does("A1 fails, with A2, A3 and B1 behind it")
            .expects("A stays in order; B is not held up")
            .ordered(),
        row("review-keeps-order", review_keeps_order, &[Order, Review])
            .does("A1 goes to review; every worker restarts; A1 is replayed")
            .expects("A2 runs only after A1")
            .ordered(),
        row("twelve-before-eleven", twelve_before_eleven, &[Order])
            .does("Sequence number 12 arrives before 11")
            .expects("12 waits; with 11, both apply in order")
            .ordered(),
        row("gap-then-resume", gap_then_resume, &[Order, Review])
            .does("Number 11 does not come in time, and then turns up")
            .expects("12 goes to review; the key resumes by itself")
            .ordered(),
        row("skip-gap", skip_gap, &[Order, Review])
            .does("A missing number never comes; discard what waits for it")
            .expects("refused until the gap is skipped; then the key goes on")
            .ordered(),
        row("stale-number", stale_number, &[Order, Review])
            .does("A new effect comes under a number that has passed")
            .expects("review as stale; the key is not blocked")
            .ordered(),
        row("two-relays", two_relays, &[Order])
            .does("One key, two outbox relays, one failed publish")
            .expects("the written order")
            .ordered(),
        row("frozen-holder", frozen_holder, &[Order, Once])
            .does("Freeze a worker that holds A1; discard A1 elsewhere; apply A2; wake it")
            .expects("A1 is not applied")
            .ordered()
            .kills(),
        row("blocked-key", blocked_key, &[Order, Recovery])
            .does("One blocked key has more messages than the in-flight limit")
            .expects("other keys keep flowing")
            .ordered(),
        row("kills-under-load", kills_under_load, &[Order, Once, NoLoss])
            .does(
                "Two workers take 120 messages over six keys, with failures, and are killed at three points",
            )
            .expects("none lost, doubled or out of order")
            .ordered()
            .kills(),
        row("java-partitions", java_partitions, &[Order])
            .does("Kafka: publish keys whose partitions under the Java client are known")
            .expects("the same partitions"),
    ]
}

async fn retry_keeps_order(s: Stage) -> Result<Kept> {
    s.script("A1", [Cue::Temporary]);
    s.retrying(&[300; 1000]).await?;
    s.publish(["A1", "A2", "A3", "B1"]).await?;
    s.seen_nth("A1", Returned, 2).await?;
    s.applied(&["B1"]).await?;
    s.script("A1", [Cue::Go]);
    emulated("a key's followers wait in the store behind its retry")
}

async fn review_keeps_order(s: Stage) -> Result<Kept> {
    s.script("A1", [Cue::Permanent, Cue::Go]);
    s.worker().await?;
    s.publish(["A1", "A2"]).await?;
    s.reviewed("A1", Reason::Failed).await?;
    s.stop_all().await?;
    s.worker().await?;
    s.publish(["A3"]).await?;
    s.seen("A3", Acked).await?;
    s.replay("A1", Replay::default()).await?;
    s.applied(&["A1", "A2", "A3"]).await?;
    emulated("a record keeps its place in its key's line, which is in the store")
}

async fn twelve_before_eleven(s: Stage) -> Result<Kept> {
    s.start(Role { first_sequence: 11, ..s.role() }).await?;
    s.publish([numbered("A", 12)]).await?;
    s.seen("A12", Acked).await?;
    s.times("A12", Started, 0)?;
    s.publish([numbered("A", 11)]).await?;
    s.applied(&["A11", "A12"]).await?;
    emulated("the store keeps each key's next number")
}

/// Lets number 12 wait in vain for 11, with 13 behind it.
async fn gap_in_review(s: &Stage) -> Result<()> {
    s.start(Role { first_sequence: 11, gap_wait: ms(1000), ..s.role() }).await?;
    s.publish([numbered("A", 12), numbered("A", 13)]).await?;
    s.reviewed("A12", Reason::SequenceGap).await?;
    let waited = s.seen("A12", Parked).await?.at - s.seen("A12", Received).await?.at;
    ensure!(waited >= ms(1000), "A12 waited only {waited:.1?} for its gap");
    s.times("A12", Started, 0)
}

async fn gap_then_resume(s: Stage) -> Result<Kept> {
    gap_in_review(&s).await?;
    s.publish([numbered("A", 11)]).await?;
    s.applied(&["A11", "A12", "A13"]).await?;
    ensure!(s.records(Select::all()).await?.is_empty(), "the record of A12 outlived its gap");
    emulated("applying a number wakes the record that waited for it")
}

async fn skip_gap(s: Stage) -> Result<Kept> {
    gap_in_review(&s).await?;
    let decided = s.review().discard(&Select::id("A12"), &Discard::default()).await?;
    ensure!(decided.count == 0, "A12 was discarded, and its gap given up unasked");
    s.discard("A12", Discard { skip_gap: true, ..Discard::default() }).await?;
    s.applied(&["A13"]).await?;
    emulated("only a person's word moves a key past a missing number")
}

async fn stale_number(s: Stage) -> Result<Kept> {
    s.worker().await?;
    let stale = errand("stale").in_sequence("A", 1);
    s.publish([numbered("A", 1), numbered("A", 2), stale, numbered("A", 3)]).await?;
    s.reviewed("stale", Reason::StaleSequence).await?;
    s.applied(&["A3"]).await?;
    s.times("stale", Started, 0)?;
    emulated("a stale record takes no place in its key's line")
}

async fn two_relays(s: Stage) -> Result<Kept> {
    let all = ids("A", 20);
    s.refuse("A3", Sending, 1);
    // Each worker with a transactional handler runs a relay.
    tokio::try_join!(s.worker(), s.worker())?;
    for written in all.chunks(5) {
        s.publish_by_outbox(written).await?;
    }
    s.seen_nth("A3", Sending, 2).await?;
    emulated("one relay has the turn at a time, and a failed row holds back its key")
}

async fn frozen_holder(s: Stage) -> Result<Kept> {
    let (gate, frozen) = (s.hold("A1", Opening), s.worker().await?);
    s.publish(["A1", "A2"]).await?;
    s.seen("A1", Held).await?;
    s.freeze(&frozen, "A1").await?;
    gate.open();
    s.script("A1", [Cue::Permanent]);
    let other = s.worker().await?;
    s.reviewed("A1", Reason::Failed).await?;
    s.discard("A1", Discard::default()).await?;
    s.applied(&["A2"]).await?;
    s.script("A1", [Cue::Go]);
    s.stop(&other).await?;
    s.thaw(&frozen);
    s.publish(["A3"]).await?;
    s.applied(&["A3"]).await?;
    s.times("A1", Started, 1)?;
    emulated("the woken worker reads the tombstone under the key's lock")
}

async fn blocked_key(s: Stage) -> Result<Kept> {
    let others = ["B1", "C1", "D1", "E1", "F1", "G1", "H1", "I1", "J1", "K1", "L1", "M1"];
    s.script("A1", [Cue::Permanent, Cue::Go]);
    s.start(Role { max_in_flight: 8, ..s.role() }).await?;
    s.publish(&ids("A", 40)).await?;
    s.publish(others).await?;
    s.applied(&others).await?;
    s.reviewed("A1", Reason::Failed).await?;
    s.replay("A1", Replay::default()).await?;
    s.applied(&["A40"]).await?;
    emulated("a blocked key's followers move to the store, and free the window")
}

async fn kills_under_load(s: Stage) -> Result<Kept> {
    let keys = ["A", "B", "C", "D", "E", "F"];
    let all: Vec<_> = (1..=20).flat_map(|number| keys.map(|key| format!("{key}{number}"))).collect();
    all.iter().step_by(11).for_each(|id| s.script(id, [Cue::Temporary, Cue::Go]));
    let gates = [("A5", Returned), ("C10", Committed), ("E15", Started)].map(|(id, at)| (id, s.hold(id, at)));
    let mut workers = vec![s.retrying(&[100]).await?, s.retrying(&[100]).await?];
    s.publish(&all).await?;
    for _ in &gates {
        let is_alive = |number: usize| !workers[number - 1].is_gone();
        let held = s.until(|history| {
            let held = history.every(Held).map(|event| event.worker).find(|&number| is_alive(number));
            let passed = history.every(Held).count() == gates.len();
            if held.is_some() || passed { Ok(held) } else { Err("A5, C10 or E15 to be held".into()) }
        });
        let Some(number) = held.await? else { break };
        s.kill(&workers[number - 1]).await;
        workers.push(s.retrying(&[100]).await?);
    }
    s.applied(&all).await?;
    emulated("each message runs under its key's lock, and only if nothing waits ahead of it")
}

async fn java_partitions(s: Stage) -> Result<Kept> {
    if s.dialect() != Dialect::Kafka {
        return unsupported("only Kafka has partitions that other producers choose");
    }
    let queue = s.props.open(&s.bus, "keyed", true).await?;
    let ends = || kafka::ends(&s.site.target.url, queue.address().name(onceq::backend::Part::Main));
    let mut expected = ends().await?;
    if expected.len() != 8 {
        return not_run("the Java client's partitions are known only for topics with eight");
    }
    for (key, partition) in kafka::JAVA_PARTITIONS {
        queue.publish(errand(key).in_sequence(key, None)).await?;
        expected[partition] += 1;
        ensure!(ends().await? == expected, "the key {key:?} did not go to partition {partition}");
    }
    native("both hash the key with murmur2")
}
