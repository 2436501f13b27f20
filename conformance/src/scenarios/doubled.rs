//! Ways in which an effect is known to happen twice.

use super::words::*;
use crate::worker::FOLLOW_UPS;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("delay-past-lease", delay_past_lease, &[Once, Delay])
            .does("A retry delay of three times the lease")
            .expects("exactly one further attempt")
            .with_and_without_store()
            .calm(),
        row("handler-past-lease", handler_past_lease, &[Once])
            .does("A 2 s lease, a 5 s handler, ten messages and two workers")
            .expects("each starts once")
            .with_and_without_store()
            .calm(),
        row("replay-one-subscriber", replay_one_subscriber, &[Once, Review])
            .does("One of two subscribers fails and is replayed")
            .expects("the other sees nothing more")
            .with_and_without_store(),
        row("kill-at-each-step", kill_at_each_step, &[Once, NoLoss])
            .does("Kill the worker between each two steps of a delivery")
            .expects("one effect")
            .on_each_store()
            .kills(),
        row("two-copies", two_copies, &[Once])
            .does("Two copies reach two workers together")
            .expects("one effect")
            .on_each_store(),
        row("stop-at-once", stop_at_once, &[Once])
            .does("Finish three messages and stop at once")
            .expects("no redelivery")
            .with_and_without_store(),
        row("one-follow-up", one_follow_up, &[Once])
            .does("Fail twice after queuing a follow-up, then succeed")
            .expects("one follow-up")
            .on_each_store(),
        row("swallowed-error", swallowed_error, &[Once, NoLoss])
            .does("A handler swallows an SQL error and returns `Ok`, alone and in a group")
            .expects("not counted as applied unless its effect commits; its neighbours' effects all commit")
            .on_each_store(),
        row("unknown-outcome", unknown_outcome, &[Once, Review])
            .does("An external call times out; a copy arrives; a person finds that it did happen")
            .expects("review, and no second call")
            .on_each_store(),
        row("idempotent-rerun", idempotent_rerun, &[NoLoss, Recovery])
            .does("The worker dies during an external call that is declared idempotent")
            .expects("it runs again with no person, and then no more")
            .on_each_store()
            .kills(),
    ]
}

async fn delay_past_lease(s: Stage) -> Result<Kept> {
    s.script("m1", [Cue::Temporary, Cue::Go]);
    s.start(Role { lease: ms(2000), retry: vec![ms(6000)], ..s.role() }).await?;
    s.publish(["m1"]).await?;
    s.applied(&["m1"]).await?;
    sleep(ms(2000) + A_WHILE).await;
    s.times("m1", Started, 2)?;
    ensure!(s.pauses("m1")[0] >= ms(6000), "m1 was tried again after {:.1?}", s.pauses("m1")[0]);
    s.by_waiting()
}

async fn handler_past_lease(s: Stage) -> Result<Kept> {
    // An external handler holds a claim, which must be kept alive too.
    let handler = if s.database.is_some() { Handler::External } else { Handler::Single };
    let role = Role { handler, lease: ms(2000), concurrency: 10, ..s.role() };
    let workers = tokio::try_join!(s.start(role.clone()), s.start(role))?;
    s.warm_up(&[&workers.0, &workers.1]).await?;
    s.await_quiet_group(2).await?;
    let all = ids("m", 10);
    s.script_all(Cue::Take(ms(5000)));
    s.publish(&all).await?;
    s.seen_each(&all, Acked).await?;
    all.iter().try_for_each(|id| s.times(id, Started, 1))?;
    emulated("onceq keeps the leases of running messages alive")
}

async fn replay_one_subscriber(s: Stage) -> Result<Kept> {
    let fail_once = |side: &Stage| side.script("m1", [Cue::Permanent, Cue::Go]);
    let [failing, other] = super::basics::fan_out(&s, &["m1"], fail_once).await?;
    failing.reviewed("m1", Reason::Failed).await?;
    failing.replay("m1", Replay::default()).await?;
    failing.applied(&["m1"]).await?;
    other.publish(["last"]).await?;
    other.applied(&["m1", "last"]).await?;
    sleep(A_WHILE).await;
    other.times("m1", Received, 1)?;
    emulated("a replay goes to its own queue, not through the routes")
}

async fn kill_at_each_step(s: Stage) -> Result<Kept> {
    let mut worker = s.worker().await?;
    for step in [Received, Opening, Started, Returned, Committing, Committed, Acking] {
        let id = format!("at-{step:?}");
        let _gate = s.hold(&id, step);
        s.publish([&id]).await?;
        s.seen(&id, Held).await?;
        s.kill(&worker).await;
        worker = s.worker().await?;
        s.seen(&id, Acked).await?;
        s.applied(&[&id]).await?;
    }
    emulated("the effect and its ledger row commit together, and the ack comes after")
}

async fn two_copies(s: Stage) -> Result<Kept> {
    let role = Role { concurrency: 1, max_in_flight: 1, ..s.role() };
    let gate = s.hold_all(Opening);
    s.script("m1", [Cue::Take(ms(300))]);
    tokio::try_join!(s.start(role.clone()), s.start(role))?;
    // The broker chooses who gets a copy, so copies are sent until each worker holds one.
    s.poll(|| async {
        let held = s.events("m1", Held);
        if held.iter().any(|copy| copy.worker != held[0].worker) {
            return Ok(Ok(()));
        }
        s.publish(["m1"]).await?;
        sleep(ms(250)).await;
        Ok(Err("a copy of m1 to reach each worker".into()))
    })
    .await?;
    gate.open();
    s.seen_nth("m1", Acked, s.events("m1", Published).len()).await?;
    emulated("the ledger row is locked before the handler runs, so the second copy waits and is suppressed")
}

async fn stop_at_once(s: Stage) -> Result<Kept> {
    let (all, worker) = (ids("m", 3), s.worker().await?);
    let gate = s.hold_all(Started);
    s.publish(&all).await?;
    s.seen_any(Started, if s.store().is_ok_and(|it| it.kind() == StoreKind::Sqlite) { 1 } else { 3 }).await?;
    gate.open();
    s.seen_each(&all, Returned).await?;
    s.stop(&worker).await?;
    s.worker().await?;
    s.publish(&ids("next", 8)).await?;
    s.applied(&ids("next", 8)).await?;
    sleep(A_WHILE).await;
    all.iter().try_for_each(|id| s.times(id, Received, 1))?;
    // A message whose ack was dropped may be hidden until its lease ends.
    s.seen_each(&all, Acked).await?;
    emulated("onceq flushes its acknowledgements before it closes")
}

async fn one_follow_up(s: Stage) -> Result<Kept> {
    let next = s.on(&s.open(FOLLOW_UPS).await?);
    s.script("m1", [Cue::FollowUpAndFail, Cue::FollowUpAndFail, Cue::FollowUp]);
    // Each attempt names its own follow-up, so the checker would see those of the failed ones.
    next.sent(&errand("m1-after-3"), None);
    tokio::try_join!(s.retrying(&[0, 0]), next.worker())?;
    s.publish(["m1"]).await?;
    next.applied(&["m1-after-3"]).await?;
    sleep(A_WHILE).await;
    emulated("a follow-up is an outbox row in the handler's transaction")
}

async fn swallowed_error(s: Stage) -> Result<Kept> {
    let (all, culprits) = (ids("m", 30), ["first", "m15"]);
    culprits.iter().for_each(|id| s.script(id, [Cue::Swallow]));
    super::ledger::run_in_groups(&s, &all).await?;
    s.applied(&[&all[..14], &all[15..]].concat()).await?;
    let store = s.store()?;
    for id in culprits {
        s.seen(id, Acked).await?;
        let counted = store.store().ledger_entry(&s.address().qualified(), id).await?.is_some();
        if store.kind() == StoreKind::Postgres {
            s.reviewed(id, Reason::Failed).await?;
            ensure!(!counted, "{id} is in the ledger, and its effect was rolled back");
        } else {
            s.applied(&[id]).await?;
        }
    }
    match store.kind() {
        StoreKind::Postgres => {
            emulated("onceq sees that the transaction has failed, and sends the culprit to review")
        }
        StoreKind::Sqlite => emulated("SQLite undoes only the failed statement, so the effect commits"),
    }
}

async fn unknown_outcome(s: Stage) -> Result<Kept> {
    s.script("m1", [Cue::Unknown]);
    s.start(Role { handler: Handler::External, retry: vec![ms(0)], ..s.role() }).await?;
    s.publish(["m1"]).await?;
    s.reviewed("m1", Reason::OutcomeUnknown).await?;
    s.publish([errand("m1").with_id("copy")]).await?;
    s.reviewed("copy", Reason::OutcomeUnknown).await?;
    s.discard("m1", Discard { applied: true, ..Discard::default() }).await?;
    s.publish([errand("m1").with_id("late")]).await?;
    s.seen("late", Acked).await?;
    s.times("late", Parked, 0)?;
    emulated("the claim stays in the ledger until a person decides")
}

async fn idempotent_rerun(s: Stage) -> Result<Kept> {
    s.allow_repeats();
    let (_gate, worker) = (s.hold("m1", Effect), s.handling(Handler::Idempotent).await?);
    s.publish(["m1"]).await?;
    s.seen("m1", Held).await?;
    s.kill(&worker).await;
    s.handling(Handler::Idempotent).await?;
    s.seen("m1", Committed).await?;
    s.publish([errand("m1").with_id("late")]).await?;
    s.seen("late", Acked).await?;
    s.times("m1", Effect, 2)?;
    s.times("late", Started, 0)?;
    emulated("the claim expires, and another worker takes it over")
}
