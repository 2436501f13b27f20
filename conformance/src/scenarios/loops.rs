//! Ways in which a message is known to go round for ever, to grow, or to take others down.

use onceq::backend::Part;

use super::words::*;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("poison", poison, &[Counting, NoLoss, Review])
            .does("A handler kills its process, among 200 healthy messages")
            .expects("review within the delivery limit; all 200 applied")
            .with_and_without_store()
            .kills(),
        row("attempts-across-restarts", attempts_across_restarts, &[Counting, Delay])
            .does("Four attempts are allowed, and the worker restarts between them")
            .expects("four calls, one record")
            .with_and_without_store(),
        row("ten-headers", ten_headers, &[Review])
            .does("Fail a message that has a full envelope and ten headers of its own")
            .expects("it reaches review with all of them")
            .with_and_without_store(),
        row("many-rounds", many_rounds, &[Review, Size])
            .does("Retry and replay one message many times")
            .expects("the same body, and no new header")
            .with_and_without_store(),
        row("deep-backlog", deep_backlog, &[Recovery])
            .does("A backlog of 64 MiB, and handlers that are blocked")
            .expects("the worker's memory levels off")
            .kills()
            .slow()
            .alone(),
        row("strangers", strangers, &[Review, NoLoss])
            .does("Plain text, `null` and an SNS wrapper come among good messages")
            .expects("each is reviewed once; the good ones run")
            .with_and_without_store(),
    ]
}

async fn poison(s: Stage) -> Result<Kept> {
    const LIMIT: usize = 4;
    let healthy = ids("m", 200);
    s.fault("a message will kill its workers");
    s.script("poison", [Cue::Die]);
    s.publish(healthy[..100].iter().map(String::as_str).chain(["poison"])).await?;
    s.publish(&healthy[100..]).await?;
    for _ in 0..=LIMIT {
        let worker = s.start(Role { delivery_limit: LIMIT as u32, ..s.role() }).await?;
        let ended = |history: &crate::history::History| worker.is_gone() || history.has("poison", Parked);
        s.until(|history| ended(history).then_some(()).ok_or("poison to run, or reach review".into()))
            .await?;
        if !worker.is_gone() {
            s.reviewed("poison", Reason::DeliveryLimit).await?;
            s.applied(&healthy).await?;
            let starts = s.events("poison", Started).len();
            return emulated(format!(
                "onceq ran suspects alone, and stopped it after {starts} of {LIMIT} starts"
            ));
        }
    }
    bail!("poison was started more than {LIMIT} times")
}

async fn attempts_across_restarts(s: Stage) -> Result<Kept> {
    s.script("m1", [Cue::Temporary]);
    s.publish(["m1"]).await?;
    for attempt in 1..=4 {
        if s.events("m1", Started).len() < attempt {
            let worker = s.retrying(&[1000; 3]).await?;
            s.seen_nth("m1", Returned, attempt).await?;
            s.stop(&worker).await?;
        }
    }
    let record = s.reviewed("m1", Reason::AttemptsExhausted).await?;
    ensure!(record.attempts == 4, "the record of m1 counts {} attempts", record.attempts);
    s.times("m1", Started, 4)?;
    emulated("the count of attempts is kept with the message, not in the worker")
}

/// Checks that a record holds the message as it was published.
fn unchanged(record: &onceq::Record, published: &Message) -> Result<()> {
    let mut kept = Message::clone(&record.message);
    kept.progress = published.progress.clone();
    ensure!(kept == *published, "{} changed on its way to review, from {published:?} to {kept:?}", kept.id);
    Ok(())
}

async fn ten_headers(s: Stage) -> Result<Kept> {
    let dressed = super::basics::fully_dressed("m1");
    let message =
        ids("header-", 10).iter().fold(dressed, |message, name| message.with_header(name, "ü \"x\""));
    s.script("m1", [Cue::Temporary]);
    s.retrying(&[1000]).await?;
    s.publish([message.clone()]).await?;
    unchanged(&s.reviewed("m1", Reason::AttemptsExhausted).await?, &message)?;
    emulated("onceq's own counters take no more headers than the broker has room for")
}

async fn many_rounds(s: Stage) -> Result<Kept> {
    let message = super::basics::fully_dressed("m1");
    s.script("m1", [Cue::Temporary]);
    s.retrying(&[0, 0, 0, 0, 1000]).await?;
    s.publish([message.clone()]).await?;
    for round in 1..=4 {
        s.seen_nth("m1", Parked, round).await?;
        unchanged(&s.reviewed("m1", Reason::AttemptsExhausted).await?, &message)?;
        if round < 4 {
            s.replay("m1", Replay::default()).await?;
        }
    }
    s.times("m1", Started, 24)?;
    emulated("onceq replaces its counters, and drops the headers that a broker adds")
}

async fn deep_backlog(s: Stage) -> Result<Kept> {
    const KIB: usize = 1024;
    let role = Role { max_in_flight: 1024, max_bytes: 1024 * KIB, lease: ms(15_000), ..s.role() };
    let worker = s.start(role).await?;
    s.warm_up(&[&worker]).await?;
    let (gate, received, before) = (s.hold_all(Started), s.all(Received).len(), worker.resident_kib());
    let pattern = super::broker::bulky("m", 64 * KIB);
    for batch in ids("m", 1024).chunks(64) {
        s.publish(
            batch.iter().map(|id| Message::json(&pattern.kind, "1", id, pattern.body.clone()).with_id(id)),
        )
        .await?;
    }
    s.seen_any(Held, s.role().concurrency).await?;
    sleep(2 * A_WHILE).await;
    let held = s.all(Received).len() - received;
    ensure!(held < 256, "the consumer took {held} messages of 64 KiB, with a limit of 1 MiB");
    if let Some((before, after)) = before.zip(worker.resident_kib()) {
        let growth = after.saturating_sub(before) / KIB;
        ensure!(growth < 32, "the worker grew by {growth} MiB");
        s.note(format!("the worker's resident memory grew by {growth} MiB"));
    }
    gate.open();
    emulated(format!("onceq stopped fetching at {held} messages"))
}

async fn strangers(s: Stage) -> Result<Kept> {
    let bodies = ["null", "plain text", r#"{"Type":"Notification","MessageId":"1","Message":"{}"}"#];
    s.worker().await?;
    for (body, id) in bodies.into_iter().zip(ids("m", 3)) {
        let mut stranger = Message::default();
        stranger.body = body.into();
        s.bus.backend().publish(s.address(), Part::Main, &[stranger.into()]).await.remove(0)?;
        s.publish([&id]).await?;
    }
    s.seen_any(Parked, 3).await?;
    s.applied(&ids("m", 3)).await?;
    let records = s.records(Select::all()).await?;
    let mut kept: Vec<_> = records.iter().map(|record| record.message.body.clone()).collect();
    kept.sort();
    ensure!(kept == bodies, "the strangers are in review as {kept:?}");
    emulated("a message with no envelope gets an id, and a record")
}
