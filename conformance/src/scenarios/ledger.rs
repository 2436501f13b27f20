//! The four outcomes of a delivery, and the ledger that keeps an effect from happening twice.

use onceq::backend::Part;

use super::words::*;
use crate::worker::OWNER;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("lost-ack", lost_ack, &[Once])
            .does("The effect commits, the ack is lost, and the message comes again")
            .expects("one effect; the second delivery is suppressed")
            .on_each_store(),
        row("new-id", new_id, &[Once])
            .does("The same effect key comes under a new id")
            .expects("suppressed, and counted")
            .on_each_store(),
        row("two-attempts", two_attempts, &[Delay, Review])
            .does("A temporary failure, with a policy of two attempts and 1,000 ms")
            .expects(
                "a second attempt no sooner than 1,000 ms; then review with id, effect key, reason, attempts",
            )
            .with_and_without_store(),
        row("straight-to-review", straight_to_review, &[Review])
            .does("An unknown kind or schema, a missing effect key, an unclassified error, a panic")
            .expects("review at once, with no retry")
            .with_and_without_store(),
        row("deadline", deadline, &[Review])
            .does("A handler runs past its deadline")
            .expects("it is cancelled, and its message goes to review")
            .with_and_without_store(),
        row("delayed-publish", delayed_publish, &[Delay])
            .does("Publish with a delay of 2.5 s")
            .expects("it starts no sooner")
            .with_and_without_store(),
        row("long-delay", long_delay, &[Delay])
            .does("Publish with a delay of 22 s, which takes several steps of a ladder")
            .expects("it starts no sooner")
            .with_and_without_store()
            .slow(),
        row("group-commit", group_commit, &[Once])
            .does("Handlers share a commit, with a failure and duplicates among them")
            .expects("only the failure is charged; each effect commits once")
            .on_each_store(),
    ]
}

async fn lost_ack(s: Stage) -> Result<Kept> {
    s.refuse("m1", Acking, 1);
    s.worker().await?;
    s.publish(["m1"]).await?;
    s.seen("m1", Acked).await?;
    s.seen_nth("m1", Received, 2).await?;
    s.times("m1", Started, 1)?;
    emulated("the ledger row commits with the effect, and suppresses the second delivery")
}

async fn new_id(s: Stage) -> Result<Kept> {
    let worker = s.worker().await?;
    s.publish(["m1"]).await?;
    s.applied(&["m1"]).await?;
    s.publish([errand("m1").with_id("m2")]).await?;
    s.seen("m2", Acked).await?;
    s.times("m2", Started, 0)?;
    let counted = s.stop(&worker).await?;
    ensure!(counted == 1, "m2 was suppressed, and the consumer counts {counted} such");
    emulated("the ledger is keyed by the effect, not by the id")
}

async fn two_attempts(s: Stage) -> Result<Kept> {
    s.script("m1", [Cue::Temporary]);
    s.retrying(&[1000]).await?;
    s.publish([errand("the-effect").with_id("m1")]).await?;
    let record = s.reviewed("m1", Reason::AttemptsExhausted).await?;
    s.times("m1", Started, 2)?;
    let pause = s.pauses("m1")[0];
    ensure!(pause >= ms(1000), "m1 was tried again after {pause:.1?}");
    let told = (record.message.effect_key.as_str(), record.attempts, record.owner.as_deref());
    ensure!(told == ("the-effect", 2, Some(OWNER)), "the record of m1 says {told:?}");
    ensure!(record.error.contains("scripted"), "the record of m1 lacks the last error: {:?}", record.error);
    s.note(format!("the second attempt came after {pause:.2?}"));
    s.by_waiting()
}

async fn straight_to_review(s: Stage) -> Result<Kept> {
    let [mut kind, mut schema, mut keyless] = ["odd-kind", "odd-schema", "keyless"].map(errand);
    (kind.kind, schema.schema, keyless.effect_key) = ("no.such.kind".into(), "1999".into(), String::new());
    s.script("failing", [Cue::Permanent]);
    s.script("panicking", [Cue::Panic]);
    s.retrying(&[0, 0]).await?;
    s.publish([kind, schema, errand("failing"), errand("panicking")]).await?;
    s.publish_bare(Part::Main, &[keyless]).await.remove(0)?;
    let expected = [
        ("odd-kind", Reason::UnknownKind, 0),
        ("odd-schema", Reason::UnknownSchema, 0),
        ("keyless", Reason::MissingKey, 0),
        ("failing", Reason::Failed, 1),
        ("panicking", Reason::Panicked, 1),
    ];
    for (id, reason, starts) in expected {
        s.reviewed(id, reason).await?;
        s.times(id, Started, starts)?;
    }
    emulated("onceq retries only what a handler names temporary")
}

async fn deadline(s: Stage) -> Result<Kept> {
    s.script("m1", [Cue::Take(ms(600_000))]);
    s.start(Role { deadline: ms(1000), retry: vec![ms(0)], ..s.role() }).await?;
    s.publish(["m1"]).await?;
    s.reviewed("m1", Reason::DeadlineExceeded).await?;
    s.times("m1", Started, 1)?;
    s.times("m1", Cancelled, 1)?;
    emulated("onceq drops the handler's future at the deadline")
}

/// Publishes with a delay, and returns how late the message started.
pub(super) async fn wait_out(s: &Stage, id: &str, delay: Duration) -> Result<Duration> {
    let asked = s.now();
    s.publish([errand(id).after(delay)]).await?;
    let waited = s.seen(id, Started).await?.at - asked;
    ensure!(waited >= delay, "{id} started after {waited:.1?} of {delay:?}");
    s.measure(|found| found.longest_delay_ms = found.longest_delay_ms.max(Some(delay.as_millis() as u64)));
    Ok(waited - delay)
}

async fn delayed_publish(s: Stage) -> Result<Kept> {
    s.worker().await?;
    wait_out(&s, "m1", ms(2500)).await?;
    s.by_waiting()
}

async fn long_delay(s: Stage) -> Result<Kept> {
    s.worker().await?;
    wait_out(&s, "m1", ms(22_000)).await?;
    s.by_waiting()
}

/// Lets a worker with group commit find these messages all waiting, once its groups have grown.
pub(super) async fn run_in_groups(s: &Stage, messages: &[String]) -> Result<()> {
    let growth = ids("grow", 12);
    let gate = s.hold("first", Opening);
    s.start(Role { handler: Handler::Grouped, concurrency: 1, max_in_flight: 128, ..s.role() }).await?;
    let mut published = 0;
    for batch in [&["first".to_owned()], &growth[..], messages] {
        s.publish(batch).await?;
        published += batch.len();
        s.seen_any(Received, published).await?;
    }
    gate.open();
    Ok(())
}

async fn group_commit(s: Stage) -> Result<Kept> {
    let all = ids("m", 60);
    s.script("m30", [Cue::Permanent]);
    run_in_groups(&s, &[&all[..], &all[..5]].concat()).await?;
    let record = s.reviewed("m30", Reason::Failed).await?;
    ensure!(record.attempts == 1, "m30 was charged {} attempts", record.attempts);
    s.applied(&[&all[..29], &all[30..]].concat()).await?;
    s.seen_any(Acked, 78).await?;
    let shared = s.all(Committed).iter().filter(|commit| commit.note.contains("group")).count();
    ensure!(shared > 0, "no two messages shared a commit");
    s.note(format!("{shared} messages shared a commit with others"));
    emulated("a failure rolls its group back, and the others run again uncharged")
}
