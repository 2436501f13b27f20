//! Ways in which queues are known to lose messages.

use onceq::Relay;
use onceq::backend::Part;
use tokio_util::task::AbortOnDropHandle;

use super::broker::bulky;
use super::words::*;
use crate::dialect::rabbit;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("undecodable", undecodable, &[NoLoss, Review])
            .does("A message cannot be decoded")
            .expects("in review with its original bytes; it can be replayed")
            .with_and_without_store(),
        row("review-unreachable", review_unreachable, &[NoLoss, Review])
            .does("A handler fails while the review queue refuses messages")
            .expects("it stays on the broker, and reaches review later"),
        row("missing-queue", missing_queue, &[NoLoss])
            .does("Publish to a missing queue, pipelined among good ones; and by the outbox")
            .expects("exactly that publish fails; an outbox row stays")
            .with_and_without_store(),
        row("missing-binding", missing_binding, &[NoLoss])
            .does("RabbitMQ: publish to a queue that has lost its binding, pipelined among good ones")
            .expects("exactly that publish fails"),
        row("refused-entry", refused_entry, &[NoLoss, Size])
            .does("One entry of a batch is too large")
            .expects("only that one reports failure"),
        row("restart-during-delays", restart_during_delays, &[NoLoss, Delay])
            .does("Kill and restart the broker during retry delays")
            .expects("all come back")
            .slow()
            .alone(),
        row("kill-during-delays", kill_during_delays, &[NoLoss, Delay])
            .does("Kill the worker during retry delays")
            .expects("all come back, and none early")
            .with_and_without_store()
            .kills(),
        row("join-and-leave", join_and_leave, &[NoLoss])
            .does("Consumers join and leave under load")
            .expects("nothing missing")
            .with_and_without_store(),
        row("straggler", straggler, &[NoLoss, Redelivery])
            .does("Hold the first message, finish nine more, and kill the worker")
            .expects("the first comes back")
            .with_and_without_store()
            .kills(),
        row("store-outage", store_outage, &[NoLoss, Recovery, Once])
            .does("The store is down for longer than the retry budget")
            .expects("no acks meanwhile; each applied once afterwards")
            .on_each_store(),
        row("outbox", outbox, &[NoLoss])
            .does("Publish inside the user's own transactions, of which one rolls back")
            .expects("only what commits is published")
            .on_each_store(),
        row("outbox-reverse-commit", outbox_reverse_commit, &[NoLoss])
            .does("Outbox rows commit in the reverse order of their writing")
            .expects("both are published")
            .on_each_store(),
    ]
}

async fn undecodable(s: Stage) -> Result<Kept> {
    let mut garbled = errand("m1");
    garbled.body = b"{\"text\": \xff\x00 \xf0\x28"[..].into();
    s.worker().await?;
    s.publish([garbled.clone()]).await?;
    let record = s.reviewed("m1", Reason::Undecodable).await?;
    ensure!(record.message.body == garbled.body, "m1 reached review as {:?}", record.message.body);
    s.replay("m1", Replay { payload: Some(errand("m1").body), ..Replay::default() }).await?;
    s.applied(&["m1"]).await?;
    emulated("onceq keeps the bytes that it cannot read")
}

async fn review_unreachable(s: Stage) -> Result<Kept> {
    s.script("m1", [Cue::Permanent]);
    s.refuse("m1", Sending, 4);
    s.worker().await?;
    s.publish(["m1"]).await?;
    s.reviewed("m1", Reason::Failed).await?;
    s.times("m1", Sending, 5)?;
    s.times("m1", Started, 1)?;
    emulated("onceq acknowledges only after the record is confirmed, and keeps trying")
}

/// Publishes to `broken` in the middle of good messages, and checks that only it fails.
async fn fails_alone(s: &Stage, broken: &Stage) -> Result<()> {
    let (before, after, doomed) = (ids("before", 20), ids("after", 20), [errand("doomed")]);
    let (first, mut middle, last) =
        tokio::join!(s.publish(&before), broken.try_publish(&doomed), s.publish(&after));
    refused("the publish of doomed", middle.remove(0), ErrorKind::NotFound)?;
    first.and(last)?;
    s.worker().await.map(drop)
}

async fn missing_queue(s: Stage) -> Result<Kept> {
    let gone = s.on(&s.open("gone").await?);
    s.bus.backend().delete(gone.address()).await?;
    fails_alone(&s, &gone).await?;
    if let Some(database) = &s.database {
        gone.write_outbox(&["waiting"]).await?.commit().await?;
        s.publish_by_outbox(&["behind"]).await?;
        s.applied(&["behind"]).await?;
        let backlog = database.store().backlog(Some(&gone.address().qualified())).await?;
        ensure!(backlog.iter().any(|it| it.outbox == 1), "the outbox row for the missing queue is gone");
    }
    native("the broker refuses that publish, and confirms the others")
}

async fn missing_binding(s: Stage) -> Result<Kept> {
    if s.dialect() != Dialect::Rabbit {
        return unsupported("only RabbitMQ has bindings");
    }
    let unbound = s.on(&s.open("unbound").await?);
    rabbit::unbind(&s.site.target.url, s.bus.namespace(), &unbound.address().name(Part::Main)).await?;
    fails_alone(&s, &unbound).await?;
    native("the broker returns a mandatory message that it cannot route")
}

async fn refused_entry(s: Stage) -> Result<Kept> {
    // A broker may close the channel of such a publish, so no other scenario shares this connection.
    let s = s.through(s.props.connect(&s.site.target.url).await?).await?;
    let huge = bulky("huge", 2 * s.capabilities().max_message_bytes + 1024);
    let [first, refusal, last] = &s.try_publish(&[errand("m1"), huge.clone(), errand("m2")]).await[..] else {
        bail!("three messages did not get three results")
    };
    refused("the publish of huge", refusal.clone(), ErrorKind::TooLarge)?;
    first.clone().and(last.clone()).context("m1 or m2 failed with it")?;

    let mut unchecked = s.publish_bare(Part::Main, &[errand("m3"), huge, errand("m4")]).await;
    s.bare(
        unchecked.remove(1).map_or_else(|error| format!("refused it alone: {error}"), |()| "took it".into()),
    );
    unchecked.into_iter().collect::<onceq::Result<()>>().context("m3 or m4 failed with it")?;
    s.worker().await?;
    emulated("onceq checks each message before sending, and gives each its own result")
}

/// Makes ten messages wait for their second attempt.
async fn ten_waiting(s: &Stage, wait: u64) -> Result<(crate::stage::Worker, Vec<String>)> {
    let (worker, all) = (s.retrying(&[wait]).await?, ids("m", 10));
    all.iter().for_each(|id| s.script(id, [Cue::Temporary, Cue::Go]));
    s.publish(&all).await?;
    s.seen_each(&all, Acked).await?;
    Ok((worker, all))
}

async fn restart_during_delays(s: Stage) -> Result<Kept> {
    if !s.control()?.is_durable() {
        return not_run("this emulator keeps its messages only in memory");
    }
    ten_waiting(&s, 16_000).await?;
    s.kill_broker().await?;
    s.restart_broker().await?;
    s.by_waiting()
}

async fn kill_during_delays(s: Stage) -> Result<Kept> {
    let (worker, all) = ten_waiting(&s, 4000).await?;
    s.kill(&worker).await;
    s.retrying(&[4000]).await?;
    for id in &all {
        s.applied(&[id]).await?;
        // A crash before the ack is durable leaves the first copy too, and that one is not a retry.
        let failed = s.seen(id, Returned).await?.at;
        let retry = s.events(id, Started).into_iter().find(|start| start.note.starts_with("attempt 2"));
        ensure!(retry.is_none_or(|retry| retry.at >= failed + ms(4000)), "{id} was tried again early");
    }
    s.by_waiting()
}

async fn join_and_leave(s: Stage) -> Result<Kept> {
    s.fault("consumers come and go");
    s.script_all(Cue::Take(ms(20)));
    let mut leaving = s.worker().await?;
    for wave in ["a", "b", "c", "d"] {
        let all = ids(wave, 30);
        s.publish(&all).await?;
        let joined = s.worker().await?;
        s.seen(&all[0], Started).await?;
        s.stop(&std::mem::replace(&mut leaving, joined)).await?;
    }
    native("what a leaving consumer holds goes to another")
}

async fn straggler(s: Stage) -> Result<Kept> {
    // One key keeps them in one partition, behind the straggler.
    let in_line = |id: &String| errand(id).in_sequence("line", None);
    let all = ids("m", 10);
    let _gate = s.hold("m1", if s.database.is_some() { Opening } else { Started });
    let worker = s.worker().await?;
    s.publish(all.iter().map(in_line)).await?;
    s.seen("m1", Held).await?;
    s.seen_each(&all[1..], Acked).await?;
    s.kill(&worker).await;
    s.worker().await?;
    s.applied(&["m1"]).await?;
    s.by_the_broker(Feature::SingleAcks, "the broker takes back what a dead consumer had not acknowledged")
}

async fn store_outage(s: Stage) -> Result<Kept> {
    let (all, postgres) = (ids("m", 10), s.store()?.kind() == StoreKind::Postgres);
    let (s, cable) = if postgres { s.with_store_cable().await? } else { (s, Default::default()) };
    let worker = s.retrying(&[100]).await?;
    s.fault("the store goes away");
    cable.cut();
    let lock = if postgres { None } else { Some(s.store()?.begin().await?) };
    s.publish(&all).await?;
    if postgres {
        s.reports(&worker, Unhealthy).await?;
        sleep(A_WHILE).await;
    } else {
        // SQLite has no connection to cut. Its outage is a write lock that is held until a worker gives up.
        s.seen_any(Opening, s.role().concurrency + 1).await?;
    }
    if let Some(ack) = s.all(Acking).first() {
        bail!("{} was acknowledged while the store was away", ack.id);
    }
    s.fault("the store is back");
    cable.mend();
    drop(lock);
    s.applied(&all).await?;
    ensure!(s.all(Started).iter().all(|it| it.note.starts_with("attempt 1")), "the outage cost an attempt");
    emulated("onceq holds what it has, and spends no attempt")
}

/// A relay in the suite's own process, until it is dropped.
fn relay(s: &Stage) -> Result<AbortOnDropHandle<onceq::Result<()>>> {
    let relay = Relay::new(s.bus.clone(), s.store()?.store());
    Ok(AbortOnDropHandle::new(tokio::spawn(relay.run_until(std::future::pending()))))
}

async fn outbox(s: Stage) -> Result<Kept> {
    drop(s.write_outbox(&["rolled-back"]).await?);
    s.publish_by_outbox(&["m1", "m2"]).await?;
    let _relay = relay(&s)?;
    // This worker has no relay, so the one above does the work.
    s.handling(Handler::External).await?;
    s.applied(&["m1", "m2"]).await?;
    s.publish_by_outbox(&["m3"]).await?;
    s.applied(&["m3"]).await?;
    emulated("the row commits with the user's transaction, and a relay publishes it")
}

async fn outbox_reverse_commit(s: Stage) -> Result<Kept> {
    if s.store()?.kind() == StoreKind::Sqlite {
        return unsupported("SQLite has one writer, so rows commit in the order of their writing");
    }
    s.worker().await?;
    let slow = s.write_outbox(&["m1"]).await?;
    s.publish_by_outbox(&["m2"]).await?;
    s.applied(&["m2"]).await?;
    s.commit_outbox(slow, &["m1"]).await?;
    emulated("the relay keeps no high-water mark that a late commit could fall below")
}
