//! What the backend does with no engine above it, whether that is what it declares, and what onceq adds.

use onceq::backend::{Counting as Exactness, Part};
use onceq::{Task, Timestamp};

use super::words::*;
use crate::worker::Errand;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("redelivery", redelivery, &[Redelivery])
            .does("Close a subscription with a message unsettled")
            .expects("it comes to the next one, flagged"),
        row("counting", counting, &[Counting])
            .does("Hand a message back four times")
            .expects("counts as exact as the backend declares"),
        row("single-acks", single_acks, &[Redelivery, NoLoss])
            .does("Acknowledge all but the first of twenty, and close")
            .expects("only the first comes back"),
        row("delay", delay, &[Delay])
            .does("Ask the backend for a delay of 1 s, and then onceq for 1.5 s")
            .expects("no message is early"),
        row("order", order, &[Order])
            .does("Read one key from an ordered queue, close halfway, and read on")
            .expects("the order of publishing, from the first unacknowledged message")
            .ordered(),
        row("duplicates", duplicates, &[Once])
            .does("Publish one message twice")
            .expects("one effect")
            .on_each_store(),
        row("size", size, &[Size])
            .does("Publish the largest message that the broker takes, and one byte more")
            .expects("delivered and still retryable; refused before sending")
            .with_and_without_store(),
    ]
}

async fn redelivery(s: Stage) -> Result<Kept> {
    s.publish(["m1"]).await?;
    let bare = s.subscribe().await?;
    let first = bare.next().await?;
    bare.close().await?;
    ensure!(first.lease.is_cancelled(), "the lease of m1 outlived its subscription");
    let bare = s.subscribe().await?;
    let second = bare.next().await?;
    bare.apply(&second).await?;
    bare.close().await?;
    let counts = [first.delivery_count, second.delivery_count];
    s.bare(format!("it came back, and the backend counted {counts:?}"));
    ensure!(counts[0] == 1 && counts[1] > 1, "m1 was counted {counts:?}, so its flag is wrong");
    s.by_the_broker(Feature::Counting, "the broker flags what it delivers again")
}

async fn counting(s: Stage) -> Result<Kept> {
    s.publish(["m1"]).await?;
    let (bare, mut counts) = (s.subscribe().await?, Vec::new());
    for turn in 1..=5 {
        let incoming = bare.next().await?;
        counts.push(incoming.delivery_count);
        if turn < 5 { bare.release(&incoming).await? } else { bare.apply(&incoming).await? }
    }
    bare.close().await?;
    s.bare(format!("the backend counted {counts:?}"));
    judge_counts(&s, &counts)
}

/// Holds the counts of one message's deliveries against what the backend declares.
pub(super) fn judge_counts(s: &Stage, counts: &[u32]) -> Result<Kept> {
    let declared = s.capabilities().counting;
    let holds = match declared {
        Exactness::Exact => counts.iter().copied().eq(1..=counts.len() as u32),
        Exactness::Approximate => counts[0] == 1 && counts.is_sorted_by(|a, b| a < b),
        Exactness::FlagOnly => counts[0] == 1 && counts[1..].iter().all(|&count| count == 2),
    };
    ensure!(holds, "m1 was counted {counts:?}, and the backend declares {declared:?}");
    match declared {
        Exactness::FlagOnly => {
            emulated("the broker has only a flag; onceq counts starts itself, from a redelivery on")
        }
        _ => s.by_the_broker(Feature::Counting, "the broker counts deliveries"),
    }
}

async fn single_acks(s: Stage) -> Result<Kept> {
    // One key keeps them in one partition, where acks out of order are hardest.
    let in_line = |id: &str| errand(id).in_sequence("line", None);
    s.publish(ids("m", 20).iter().map(|id| in_line(id))).await?;
    let bare = s.subscribe().await?;
    let first = bare.next().await?;
    for _ in 1..20 {
        bare.apply(&bare.next().await?).await?;
    }
    bare.close().await?;
    s.publish([in_line("last")]).await?;
    let bare = s.subscribe().await?;
    for _ in 0..2 {
        let incoming = bare.next().await?;
        let id = &incoming.message.id;
        ensure!([&first.message.id, "last"].contains(&id.as_str()), "{id} came back after its ack");
        bare.apply(&incoming).await?;
    }
    bare.close().await?;
    s.bare("only the unacknowledged one came back");
    s.by_the_broker(Feature::SingleAcks, "the broker takes an acknowledgement for each message")
}

async fn delay(s: Stage) -> Result<Kept> {
    if s.capabilities().delays {
        let (bare, asked) = (s.subscribe().await?, s.now());
        let message = errand("m1").not_before(Timestamp::now() + ms(1000));
        s.publish_bare(Part::Delay(ms(1000)), &[message]).await.remove(0)?;
        let incoming = bare.next().await?;
        let waited = s.now() - asked;
        bare.apply(&incoming).await?;
        bare.close().await?;
        // A step holds a message only about that long; the engine sends an early one round again.
        ensure!(waited >= ms(800), "m1 came after {waited:.0?} of 1 s, and the backend declares delays");
        s.bare(format!("the backend held it for {waited:.1?} of 1 s"));
    } else {
        s.bare("the backend declares that it cannot delay a message");
    }
    s.worker().await?;
    super::ledger::wait_out(&s, "m2", ms(1500)).await?;
    s.by_waiting()
}

async fn order(s: Stage) -> Result<Kept> {
    let all = ids("A", 24);
    s.publish(&all).await?;
    for part in all[..16].chunks(8) {
        let bare = s.subscribe().await?;
        for id in part {
            let incoming = bare.next().await?;
            ensure!(incoming.message.id == *id, "{} came where {id} should have", incoming.message.id);
            bare.apply(&incoming).await?;
        }
        bare.next().await?;
        bare.close().await?;
    }
    s.bare(
        "in order, also after a close with one unacknowledged; it has no retry that would keep a key's place",
    );
    s.worker().await?;
    s.by_the_broker(Feature::Order, "the broker delivers a key in order, to one consumer at a time")
}

async fn duplicates(s: Stage) -> Result<Kept> {
    s.publish(["m1"]).await?;
    s.publish(["m1"]).await?;
    s.worker().await?;
    s.applied(&["m1"]).await?;
    // Only a whole wait with no second copy shows that the broker has dropped it.
    if s.seen_nth("m1", Acked, 2).await.is_err() && s.events("m1", Received).len() == 1 {
        s.bare("the backend delivered one copy");
        return native("the broker drops the second copy");
    }
    s.bare("the backend delivered both copies");
    emulated("the ledger suppresses the second copy")
}

/// An errand with a body of `bytes`, which does not compress.
pub(super) fn bulky(id: &str, bytes: usize) -> Message {
    // The piece is longer than the window of the usual compressors, and far quicker to make than the whole.
    let mut random = fastrand::Rng::with_seed(1);
    let piece: Vec<u8> = (0..bytes.min(1 << 20)).map(|_| random.alphanumeric() as u8).collect();
    let mut body = piece.repeat(bytes.div_ceil(piece.len()));
    body.truncate(bytes);
    body[..9].copy_from_slice(br#"{"text":""#);
    body[bytes - 2..].copy_from_slice(br#""}"#);
    let mut message = Message::json(Errand::KIND, Errand::SCHEMA, id, body).with_id(id);
    // Its text would otherwise vary in length.
    message.time = Some(Timestamp::UNIX_EPOCH);
    message
}

async fn size(s: Stage) -> Result<Kept> {
    let declared = s.capabilities().max_message_bytes;
    let whole = bulky("large", declared + 1);
    let fits = |bytes| {
        let mut message = whole.clone();
        message.body.truncate(bytes);
        s.queue.outbox_entry(message).is_ok()
    };
    let (mut largest, mut too_large) = (0, declared + 1);
    ensure!(!fits(too_large), "the backend declares a limit of {declared} bytes, and accepts more");
    while largest + 1 < too_large {
        let middle = largest.midpoint(too_large);
        *if fits(middle) { &mut largest } else { &mut too_large } = middle;
    }
    ensure!(
        declared - largest < 16 << 10,
        "the backend declares {declared} bytes, and accepts only {largest}"
    );
    let refusal = s.try_publish(&[bulky("extra", largest + 1)]).await.remove(0);
    ensure!(!refusal.as_ref().is_err_and(onceq::Error::may_have_arrived), "extra was sent");
    refused("one byte more", refusal, ErrorKind::TooLarge)?;

    let large = bulky("large", largest);
    s.script("large", [Cue::Temporary]);
    s.retrying(&[1000]).await?;
    s.publish([large.clone()]).await?;
    let record = s.reviewed("large", Reason::AttemptsExhausted).await?;
    ensure!(record.message.body == large.body, "large reached review with another body");
    s.times("large", Started, 2)?;
    let largest = largest as u64;
    s.measure(|found| {
        found.largest_body_bytes = Some(found.largest_body_bytes.unwrap_or(largest).min(largest))
    });
    s.bare(format!(
        "the backend declares {declared} bytes, and carried a body of {largest} with its envelope"
    ));
    native(format!(
        "a body of {largest} bytes was delivered, retried and reviewed; onceq keeps the rest for headers"
    ))
}
