//! Ways in which consumers are known to stop for good, or to take too long.

use onceq::backend::Part;
use onceq::topology::{Change, Entry, Reconciler, Topology, canary};

use super::words::*;
use crate::dialect::{kafka, rabbit, sqs};

/// How soon work must resume after a connection has gone silent.
const SILENCE_BOUND: Duration = ms(75_000);

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("silent-connection", silent_connection, &[Recovery])
            .does("The connection to the broker goes silent without closing")
            .expects("work resumes within 75 s")
            .cuts()
            .slow(),
        row("silent-store", silent_store, &[Recovery, Once])
            .does("The connections to the store go silent without closing")
            .expects("work resumes within 75 s")
            .on_each_store()
            .slow(),
        row("three-restarts", three_restarts, &[Recovery])
            .does("Kill and restart the broker three times")
            .expects("unhealthy meanwhile, then work resumes")
            .slow()
            .alone(),
        row("broker-outage", broker_outage, &[Recovery])
            .does("The broker cannot be reached for a time")
            .expects("unhealthy meanwhile, then work resumes")
            .cuts(),
        row("deleted-queue", deleted_queue, &[Recovery])
            .does("Delete the queue under a consumer")
            .expects("it is made again, and work resumes"),
        row("cut-during-handler", cut_during_handler, &[Recovery, NoLoss])
            .does("Cut the connection in the middle of a handler")
            .expects("no wrong ack; consumption goes on")
            .with_and_without_store()
            .cuts(),
        row("paused-partition", paused_partition, &[Recovery])
            .does("Another consumer comes and goes while the first is full, which moves Kafka's paused partitions")
            .expects("the queue drains"),
        row("claim-owner-dies", claim_owner_dies, &[Recovery, Once, Review])
            .does("The owner of an external claim dies")
            .expects("review once the claim expires; no second call unasked")
            .on_each_store()
            .kills(),
        row("claim-owner-freezes", claim_owner_freezes, &[Recovery, Once])
            .does("The owner of an idempotent claim freezes, is replaced, wakes and fails")
            .expects("bounded takeover; the old owner overwrites nothing")
            .on_each_store()
            .kills(),
        row("two-stage-shutdown", two_stage_shutdown, &[NoLoss, Recovery])
            .does("Shut down with a slow handler, a stuck one, and messages that have not started")
            .expects("the slow one finishes, the stuck one is cancelled, and the rest go back").calm(),
        row("shutdown-without-broker", shutdown_without_broker, &[Recovery])
            .does("Shut down while the broker is gone")
            .expects("it returns within the grace period and 20 s")
            .cuts().calm(),
        row("drifted-queue", drifted_queue, &[NoLoss])
            .does("Reconcile a drifted queue that holds messages")
            .expects("the difference is named; the messages are intact"),
        row("short-delay-after-long", short_delay_after_long, &[Delay])
            .does("Delay one message by 10 s, and then another by 1 s")
            .expects("the second does not wait for the first")
            .with_and_without_store().calm(),
    ]
}

/// Checks that a message that is published after `silence` is applied in time.
async fn resumes(s: &Stage, silence: impl FnOnce()) -> Result<Kept> {
    s.worker().await?;
    s.publish(["before"]).await?;
    s.seen("before", Acked).await?;
    s.fault("the connections go silent");
    let began = s.now();
    silence();
    s.publish(["after"]).await?;
    let took = s.seen("after", Acked).await?.at - began;
    ensure!(took <= SILENCE_BOUND, "after was handled only after {took:.0?}");
    emulated(format!("onceq gave the connection up, and work resumed after {took:.0?}"))
}

async fn silent_connection(s: Stage) -> Result<Kept> {
    if s.site.is_in_process() {
        return unsupported("a broker in the process has no connection that could go silent");
    }
    resumes(&s, || s.props.cable.silence()).await
}

async fn silent_store(s: Stage) -> Result<Kept> {
    if s.store()?.kind() == StoreKind::Sqlite {
        return unsupported("SQLite has no connection that could go silent");
    }
    let (s, cable) = s.with_store_cable().await?;
    resumes(&s, || cable.silence()).await
}

async fn three_restarts(s: Stage) -> Result<Kept> {
    let durable = s.control()?.is_durable();
    let worker = s.worker().await?;
    for id in ids("m", 3) {
        s.kill_broker().await?;
        s.reports(&worker, Unhealthy).await?;
        s.restart_broker().await?;
        s.reports(&worker, Healthy).await?;
        s.insist(&id).await?;
        s.applied(&[&id]).await?;
    }
    emulated(if durable {
        "onceq connects again"
    } else {
        "onceq connects again, and makes the lost queue again"
    })
}

async fn broker_outage(s: Stage) -> Result<Kept> {
    let worker = s.start(Role { lease: ms(4000), ..s.role() }).await?;
    s.cut();
    s.reports(&worker, Unhealthy).await?;
    s.publish(&ids("m", 5)).await?;
    s.mend();
    s.applied(&ids("m", 5)).await?;
    s.reports(&worker, Healthy).await?;
    emulated("onceq connects again, with growing pauses")
}

async fn deleted_queue(s: Stage) -> Result<Kept> {
    s.worker().await?;
    s.publish(["before"]).await?;
    s.seen("before", Acked).await?;
    s.fault("deleting the queue");
    s.bus.backend().delete(s.address()).await?;
    s.insist("after").await?;
    emulated("the consumer makes the queue again, and subscribes")
}

async fn cut_during_handler(s: Stage) -> Result<Kept> {
    let gate = s.hold("m1", Started);
    let worker = s.start(Role { lease: ms(4000), grace: ms(0), ..s.role() }).await?;
    s.publish(["m1"]).await?;
    s.seen("m1", Held).await?;
    s.cut();
    s.mend();
    // If the old delivery's tag were sent on the new connection, it would settle this one.
    let bait = s.hold_each("m2", if s.database.is_some() { Opening } else { Started });
    s.publish(["m2"]).await?;
    s.seen("m2", Held).await?;
    gate.open();
    s.seen("m1", Acked).await?;
    // The bait is never finished here, so it is applied only if the broker still has it.
    s.stop(&worker).await?;
    bait.open();
    s.worker().await?;
    s.applied(&["m1", "m2"]).await?;
    emulated("a delivery is settled only on the subscription that it came from")
}

async fn paused_partition(s: Stage) -> Result<Kept> {
    s.fault("a consumer comes and goes");
    let role = Role { concurrency: 1, max_in_flight: 2, ..s.role() };
    let gate = s.hold_all(Started);
    // Keys put some in every partition, so any share has work.
    s.publish(ids("m", 64).iter().map(|id| errand(id).in_sequence(id, None))).await?;
    s.start(role.clone()).await?;
    s.seen_any(Received, 2).await?;
    let visitor = s.start(Role { grace: ms(0), ..role }).await?;
    let has_share =
        |history: &crate::history::History| history.every(Held).any(|it| it.worker == visitor.number);
    s.until(|history| has_share(history).then_some(()).ok_or("the second worker to get a share".into()))
        .await?;
    s.stop(&visitor).await?;
    gate.open();
    native("what the visitor held comes back to the first consumer")
}

async fn claim_owner_dies(s: Stage) -> Result<Kept> {
    let (_gate, owner) = (s.hold("m1", Started), s.handling(Handler::External).await?);
    s.publish(["m1"]).await?;
    s.seen("m1", Held).await?;
    s.kill(&owner).await;
    let died = s.now();
    s.handling(Handler::External).await?;
    s.reviewed("m1", Reason::OutcomeUnknown).await?;
    s.note(format!("it reached review {:.1?} after the death", s.seen("m1", Parked).await?.at - died));
    s.times("m1", Started, 1)?;
    s.replay("m1", Replay::default()).await?;
    s.applied(&["m1"]).await?;
    emulated("an expired claim means that the outcome is unknown, and a replay clears it")
}

async fn claim_owner_freezes(s: Stage) -> Result<Kept> {
    s.script("m1", [Cue::Temporary, Cue::Go]);
    let role = Role { handler: Handler::Idempotent, retry: vec![ms(0)], ..s.role() };
    let (gate, owner) = (s.hold("m1", Started), s.start(role.clone()).await?);
    s.publish(["m1"]).await?;
    s.seen("m1", Held).await?;
    s.freeze(&owner, "m1").await?;
    gate.open();
    let heir = s.start(role).await?;
    s.seen("m1", Committed).await?;
    s.stop(&heir).await?;
    s.thaw(&owner);
    s.publish([errand("m1").with_id("late")]).await?;
    s.seen("late", Acked).await?;
    s.stop(&owner).await?;
    let entry = s.store()?.store().ledger_entry(&s.address().qualified(), "m1").await?;
    ensure!(entry.as_ref().is_some_and(|it| it.claim.is_none()), "the ledger's row for m1 became {entry:?}");
    s.times("m1", Started, 2)?;
    emulated("a claim has a token, and only its holder's failure counts")
}

async fn two_stage_shutdown(s: Stage) -> Result<Kept> {
    let (slow, _stuck) = (s.hold("slow", Started), s.hold("stuck", Started));
    let worker = s.start(Role { concurrency: 2, grace: ms(5000), ..s.role() }).await?;
    s.publish(["slow", "stuck"]).await?;
    s.seen_any(Held, 2).await?;
    s.publish(["m1", "m2"]).await?;
    s.seen_each(&["m1", "m2"], Received).await?;
    let began = s.now();
    let finish_late = async {
        sleep(ms(500)).await;
        slow.open();
    };
    tokio::join!(biased; s.stop(&worker), finish_late).0?;
    let cancelled = s.seen("stuck", Cancelled).await?.at - began;
    ensure!(cancelled >= ms(5000), "stuck was cancelled after {cancelled:.1?} of its grace period");
    s.times("slow", Acked, 1)?;
    ensure!(s.all(Started).len() == 2, "m1 or m2 started during the shutdown");
    s.worker().await?;
    emulated("onceq stops intake, waits out the grace period, cancels, and hands back")
}

async fn shutdown_without_broker(s: Stage) -> Result<Kept> {
    let gate = s.hold("m1", Started);
    let worker = s.start(Role { grace: ms(1000), lease: ms(4000), ..s.role() }).await?;
    s.publish(["m1"]).await?;
    s.seen("m1", Held).await?;
    s.cut();
    gate.open();
    let began = s.now();
    s.stop(&worker).await?;
    let took = s.now() - began;
    ensure!(took < ms(21_000), "the shutdown took {took:.0?}");
    s.mend();
    s.worker().await?;
    emulated(format!("onceq bounds each step of closing; it took {took:.1?}"))
}

async fn drifted_queue(s: Stage) -> Result<Kept> {
    let entry = Entry::subscription("billing", "reminder");
    let s = s.on(&s.open(&entry.name()).await?);
    let (url, name) = (&s.site.target.url, s.bus.backend().physical_names(s.address(), Part::Main).remove(0));
    let setting = match s.dialect() {
        Dialect::Rabbit => rabbit::drift(url, &name).await?,
        Dialect::Kafka => kafka::drift(url, &name).await?,
        Dialect::Sqs => sqs::drift(url, &name).await?,
        Dialect::Other if s.site.is_in_process() => return unsupported("its queues have no settings"),
        Dialect::Other => return not_run("the suite knows no way to change this broker's settings"),
    };
    s.bus.backend().create(s.address()).await?;
    s.publish(&ids("m", 5)).await?;
    s.props.will_make(canary(s.bus.namespace())?);
    let reconciler = std::sync::Arc::new(Reconciler::new(&s.bus).declare(Topology::new([entry])?));
    let named = s.poll(|| async {
        let reconciler = reconciler.clone();
        let mut events = s.props.to_the_end(async move { reconciler.apply().await }).await??.into_iter();
        let drift = events.find(|event| event.change == Change::Drift && event.detail.contains(setting));
        Ok(drift.ok_or_else(|| format!("the reconciler to name {setting}")))
    });
    s.note(named.await?.detail);
    s.worker().await?;
    emulated("the reconciler names the setting, and leaves the queue as it is")
}

async fn short_delay_after_long(s: Stage) -> Result<Kept> {
    s.warm_up(&[&s.worker().await?]).await?;
    let long = super::ledger::wait_out(&s, "long", ms(10_000));
    let short = async {
        s.seen("long", Published).await?;
        super::ledger::wait_out(&s, "short", ms(1000)).await
    };
    let (_, late) = tokio::try_join!(long, short)?;
    let is_first = s.seen("short", Started).await?.at < s.seen("long", Started).await?.at;
    ensure!(is_first, "short waited for long, and was {late:.1?} late");
    s.note(format!("the short one was {late:.1?} late"));
    s.by_waiting()
}
