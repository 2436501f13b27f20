//! What any queue must do.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use onceq::backend::Address;
use onceq::topology::{Entry, Reconciler, Topology, canary};
use onceq::{Pull, Task, Timestamp};
use tokio::time::timeout;

use super::words::*;
use crate::worker::Errand;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("round-trip", round_trip, &[NoLoss])
            .does("Send every envelope field, odd headers, and binary and empty bodies")
            .expects("intact, or refused at publish with the cause"),
        row("competing-consumers", competing_consumers, &[NoLoss, Once])
            .does("20 consumers compete for 200 messages")
            .expects("each message once"),
        row("two-queues", two_queues, &[NoLoss, Once])
            .does("Two queues carry messages with the same effect keys")
            .expects("each message once per queue, never mixed")
            .with_and_without_store(),
        row("two-subscribers", two_subscribers, &[NoLoss])
            .does("Two systems subscribe to one kind")
            .expects("each gets each message once")
            .with_and_without_store(),
        row("publish-first", publish_first, &[NoLoss])
            .does("Publish before any consumer has ever started")
            .expects("all arrive")
            .with_and_without_store(),
        row("hand-back", hand_back, &[Redelivery, Counting])
            .does("Hand a delivery back; drop it unsettled; close with it unsettled")
            .expects("it returns, redelivered, with a higher count"),
        row("use-after-close", use_after_close, &[Recovery])
            .does("Use a receiver and a bus after closing them")
            .expects("a typed error, and no hang"),
        row("missing-queue", missing_queue, &[Recovery])
            .does("Open a missing queue with no right to create it; pull from a deleted one")
            .expects("a typed error, and no hang"),
        row("cancelled-receive", cancelled_receive, &[NoLoss])
            .does("Cancel `receive` again and again while messages arrive")
            .expects("nothing stranded"),
        row("concurrency", concurrency, &[])
            .does("Slow handlers at concurrency 4")
            .expects("4 is reached and never passed"),
        row("pull-limit", pull_limit, &[])
            .does("Pull past the in-flight limit")
            .expects("`TooManyInFlight` until one is settled"),
        row("pull-and-vanish", pull_and_vanish, &[Redelivery])
            .does("Pull a message and never settle it")
            .expects("it returns after its deadline"),
        row("batch-handler", batch_handler, &[NoLoss, Once])
            .does("A batch handler fails one message for good and one for now")
            .expects("only those two are charged; the others apply once")
            .with_and_without_store(),
    ]
}

/// A message with every field set.
pub(super) fn fully_dressed(id: &str) -> Message {
    let mut message = errand(id).in_sequence("größe 7", 7);
    message.effect_key = format!("effect «{id}»");
    message.time = Some(Timestamp::constant(1_614_556_800, 123_456_789));
    message.source = "/conformance/ü".into();
    (message.correlation_id, message.batch_id) = (Some("request 1".into()), Some("run 2".into()));
    message.traceparent = Some("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01".into());
    message.tracestate = Some("a=1,b=2".into());
    message.extensions.insert("tenant".into(), "north".into());
    message
}

async fn round_trip(s: Stage) -> Result<Kept> {
    let raw = |id: &str, body: Vec<u8>| Message::bytes("raw", "1", id, body).with_id(id);
    let mut messages = [
        fully_dressed("dressed"),
        errand("unicode").with_header("größe", "注文 😀"),
        errand("quotes").with_header("quote", r#"'"\ , ; = %41"#).with_header("empty", ""),
        errand("controls").with_header("controls", "a\r\nb\t\u{0}\u{1b}[0m\u{7f}"),
        raw("binary", (0..=255).collect()),
        raw("no-body", Vec::new()),
    ];
    messages.iter_mut().for_each(|message| _ = message.time.get_or_insert(Timestamp::now()));
    let mut expected = Vec::new();
    for (message, result) in messages.iter().zip(s.try_publish(&messages).await) {
        match result {
            Ok(_) => expected.push(message),
            Err(error) if error.kind() == ErrorKind::Invalid && message.id != "dressed" => {
                s.note(format!("{} was refused: {error}", message.id));
            }
            Err(error) => bail!("{} was not published: {error}", message.id),
        }
    }
    let receiver = s.queue.receiver(Pull::default()).await?;
    for _ in &expected {
        let delivery = s.pull(&receiver).await?;
        let got = delivery.message();
        let sent = expected.iter().find(|sent| sent.id == got.id);
        ensure!(sent == Some(&got), "{} changed on its way, from {sent:?} to {got:?}", got.id);
        s.apply(delivery).await?;
    }
    receiver.close().await?;
    match s.dialect() {
        Dialect::Sqs => {
            emulated("SQS carries only text and ten attributes, so onceq packs and encodes the rest")
        }
        _ => native(format!("{} of {} came back intact", expected.len(), messages.len())),
    }
}

async fn competing_consumers(s: Stage) -> Result<Kept> {
    let role = Role { concurrency: 1, max_in_flight: 2, ..s.role() };
    try_join_all((0..20).map(|_| s.start(role.clone()))).await?;
    // A group that is still forming moves messages that are in flight, and a plain handler may then repeat.
    s.await_quiet_group(20).await?;
    s.script_all(Cue::Take(ms(20)));
    let all = ids("m", 200);
    s.publish(&all).await?;
    s.applied(&all).await?;
    let workers: BTreeSet<_> = s.all(Effect).iter().map(|effect| effect.worker).collect();
    ensure!(workers.len() > 1, "one consumer got every message");
    native(format!("{} of the 20 shared the work", workers.len()))
}

async fn two_queues(s: Stage) -> Result<Kept> {
    let other = s.on(&s.open("other").await?);
    for (side, own) in [(&s, "left"), (&other, "right")] {
        side.worker().await?;
        side.publish(ids("shared", 10).iter().chain(&ids(own, 10))).await?;
    }
    native("each queue has its own messages")
}

/// Two subscribers to errands, each with a worker, that have both been sent these messages.
pub(super) async fn fan_out(s: &Stage, ids: &[&str], script: impl Fn(&Stage)) -> Result<[Stage; 2]> {
    let entries = ["billing", "mail"].map(|system| Entry::subscription(system, Errand::KIND));
    s.props.will_make(canary(s.bus.namespace())?);
    for entry in &entries {
        s.props.will_make(Address::new(s.bus.namespace(), &entry.name())?);
    }
    let reconciler = Reconciler::new(&s.bus).declare(Topology::new(entries.clone())?);
    s.props.to_the_end(async move { reconciler.apply().await }).await??;
    let sides = [s.on(&s.open(&entries[0].name()).await?), s.on(&s.open(&entries[1].name()).await?)];
    script(&sides[0]);
    for id in ids {
        s.bus.publish(errand(id)).await?;
        sides.iter().for_each(|side| side.sent(&errand(id), None));
    }
    try_join_all(sides.iter().map(Stage::worker)).await?;
    Ok(sides)
}

async fn two_subscribers(s: Stage) -> Result<Kept> {
    fan_out(&s, &["m1", "m2", "m3"], |_| {}).await?;
    emulated("onceq publishes one confirmed copy to each subscriber's queue")
}

async fn publish_first(s: Stage) -> Result<Kept> {
    s.publish(&ids("m", 30)).await?;
    s.worker().await?;
    native("the queue keeps them")
}

async fn hand_back(s: Stage) -> Result<Kept> {
    s.publish(["m1"]).await?;
    let receiver = s.queue.receiver(Pull::default()).await?;
    let first = s.pull(&receiver).await?;
    let mut counts = vec![first.delivery_count()];
    first.release().await?;
    counts.push(s.pull(&receiver).await?.delivery_count());
    let unsettled = s.pull(&receiver).await?;
    counts.push(unsettled.delivery_count());
    receiver.close().await?;

    let receiver = s.queue.receiver(Pull::default()).await?;
    let last = s.pull(&receiver).await?;
    counts.push(last.delivery_count());
    ensure!(last.redelivered(), "m1 came back without the redelivered flag");
    refused("an ack after the close", unsettled.ack().await, ErrorKind::LeaseLost)?;
    s.apply(last).await?;
    receiver.close().await?;
    super::broker::judge_counts(&s, &counts)
}

async fn use_after_close(s: Stage) -> Result<Kept> {
    let bus = s.props.connect(&s.site.target.url).await?;
    let queue = bus.queue(s.queue.name()).await?;
    let receiver = queue.receiver(Pull::default()).await?;
    let (waiting, closed) =
        s.soon("a close", async { tokio::join!(receiver.receive(), receiver.close()) }).await?;
    closed?;
    refused("a receive across the close", waiting, ErrorKind::Closed)?;
    s.soon("a close", bus.close()).await?;
    refused("a publish", s.soon("an error", queue.publish(errand("m1"))).await?, ErrorKind::Closed)?;
    refused("a pull", s.soon("an error", queue.receiver(Pull::default())).await?, ErrorKind::Closed)?;
    emulated("onceq refuses each call with `Closed`")
}

async fn missing_queue(s: Stage) -> Result<Kept> {
    s.props.will_make(Address::new(s.bus.namespace(), "missing")?);
    refused(
        "opening it",
        s.soon("an error", s.bus.verify_only().queue("missing")).await?,
        ErrorKind::NotFound,
    )?;
    s.bus.backend().delete(s.address()).await?;
    let pull = async { s.queue.receiver(Pull::default()).await?.receive().await };
    refused("a pull", s.soon("an error", pull).await?, ErrorKind::NotFound)?;
    native("the broker says that it is missing, and each call fails with `NotFound`")
}

async fn cancelled_receive(s: Stage) -> Result<Kept> {
    let (receiver, mut cancelled) = (s.queue.receiver(Pull::default()).await?, 0);
    for id in ids("m", 20) {
        let impatient = async {
            loop {
                match timeout(ms(cancelled % 3), receiver.receive()).await {
                    Ok(delivery) => return delivery,
                    Err(_) => cancelled += 1,
                }
            }
        };
        let publish = async {
            sleep(ms(10)).await;
            s.publish([&id]).await
        };
        let awaited = format!("{id} to arrive");
        let (delivery, published) = tokio::join!(s.soon(&awaited, impatient), publish);
        published?;
        let delivery = delivery??;
        ensure!(!delivery.redelivered(), "{id} was stranded until its lease ended");
        s.apply(delivery).await?;
    }
    receiver.close().await?;
    emulated(format!("what is fetched waits for the next call; {cancelled} calls were cancelled"))
}

async fn concurrency(s: Stage) -> Result<Kept> {
    let gate = s.hold_all(Started);
    s.publish(&ids("m", 12)).await?;
    s.start(Role { concurrency: 4, ..s.role() }).await?;
    s.seen_any(Received, 12).await?;
    s.seen_any(Started, 4).await?;
    sleep(A_WHILE).await;
    let running = s.all(Started).len();
    ensure!(running == 4, "{running} handlers ran at once");
    gate.open();
    emulated("onceq runs four, and holds the rest")
}

async fn pull_limit(s: Stage) -> Result<Kept> {
    s.publish(&ids("m", 4)).await?;
    let receiver = s.queue.receiver(Pull { max_in_flight: 3, ..Pull::default() }).await?;
    let [first, second, third] =
        [s.pull(&receiver).await?, s.pull(&receiver).await?, s.pull(&receiver).await?];
    refused("a fourth pull", s.soon("an error", receiver.receive()).await?, ErrorKind::TooManyInFlight)?;
    s.apply(first).await?;
    for delivery in [s.pull(&receiver).await?, second, third] {
        s.apply(delivery).await?;
    }
    receiver.close().await?;
    emulated("onceq counts what is unsettled")
}

async fn pull_and_vanish(s: Stage) -> Result<Kept> {
    s.publish(["m1"]).await?;
    let receiver = s.queue.receiver(Pull { deadline: ms(1000), ..Pull::default() }).await?;
    let asked = s.now();
    let forgotten = s.pull(&receiver).await?;
    let again = s.pull(&receiver).await?;
    let waited = s.now() - asked;
    ensure!(waited >= ms(1000), "m1 came back after {waited:.0?}, before its deadline");
    ensure!(again.redelivered(), "m1 came back without the redelivered flag");
    refused("a late ack", forgotten.ack().await, ErrorKind::LeaseLost)?;
    drop(again);
    receiver.close().await?;
    s.worker().await?;
    emulated("onceq hands a pulled message back at its deadline")
}

async fn batch_handler(s: Stage) -> Result<Kept> {
    s.script("m7", [Cue::Permanent]);
    s.script("m9", [Cue::Temporary, Cue::Temporary, Cue::Go]);
    let gate = s.hold("first", Started);
    s.start(Role { handler: Handler::Batch, concurrency: 1, retry: vec![ms(0); 2], ..s.role() }).await?;
    s.publish(["first"]).await?;
    s.seen("first", Held).await?;
    s.publish(&ids("m", 20)).await?;
    s.seen_any(Received, 21).await?;
    gate.open();
    let record = s.reviewed("m7", Reason::Failed).await?;
    ensure!(record.attempts == 1, "m7 was charged {} attempts", record.attempts);
    s.applied(&ids("m", 20).into_iter().filter(|id| id != "m7").collect::<Vec<_>>()).await?;
    ensure!(s.all(Started).iter().any(|start| start.note.contains("batch")), "no call had several messages");
    emulated("onceq settles each member of a batch by its own result")
}
