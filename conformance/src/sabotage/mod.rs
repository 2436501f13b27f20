//! Every check can fail: a backend or a store with one defect is caught by the scenario meant for it,
//! and with none it passes them all.

mod broker;
mod store;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use onceq::backend::Backend;
use onceq::memory::MemoryBroker;
use tokio_util::sync::CancellationToken;

use crate::{Cell, Suite, Target, Verdict};

/// How a defect must show.
#[derive(Clone, Copy, Debug)]
enum Sign {
    Lost,
    Doubled,
    Reordered,
    Says(&'static str),
}

async fn caught(mut suite: Suite, scenario: &str, sign: Sign) -> Result<(), String> {
    if matches!(sign, Sign::Lost) {
        // Only a wait that runs out shows a loss.
        suite.patience = Duration::from_secs(15);
    }
    let findings = suite.only(scenario).run(vec![Target::memory()]).await;
    let [cell] = &findings.results[..] else { return Err(format!("{scenario} names no single scenario")) };
    let shows = match sign {
        Sign::Lost => cell.lost > 0,
        Sign::Doubled => cell.duplicated > 0,
        Sign::Reordered => cell.reordered > 0,
        Sign::Says(text) => cell.how.contains(text),
    };
    let has_history = cell.evidence.iter().any(|line| line.contains("Published"));
    if cell.verdict == Verdict::Failed && shows && has_history { Ok(()) } else { Err(format!("{cell:#?}")) }
}

async fn assert_caught<D: std::fmt::Debug + Copy>(cases: &[(D, &str, Sign)], suite: fn(D) -> Suite) {
    let tries = cases.iter().map(|&(defect, scenario, sign)| async move {
        let missed = caught(suite(defect), scenario, sign).await.err()?;
        Some(format!("{defect:?} did not show as {sign:?}: {missed}"))
    });
    let missed: Vec<_> = join_all(tries).await.into_iter().flatten().collect();
    assert!(missed.is_empty(), "{}", missed.join("\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_defect_of_a_backend_is_caught() {
    use broker::Defect::*;
    let cases = [
        (AcksEarly, "loss/straggler", Sign::Lost),
        (AcksEverythingBefore, "loss/straggler", Sign::Lost),
        (DropsAPublish, "basics/publish-first", Sign::Lost),
        (ConfirmsUnroutable, "loss/missing-queue", Sign::Says("succeeded")),
        (StrandsWhenCancelled, "basics/cancelled-receive", Sign::Lost),
        (PublishesTwice, "basics/competing-consumers", Sign::Doubled),
        (ForgetsAcks, "doubled/stop-at-once", Sign::Doubled),
        (ForgetsAcks, "broker/single-acks", Sign::Says("after its ack")),
        (HidesTheFlag, "broker/redelivery", Sign::Says("flag is wrong")),
        (HidesTheFlag, "loops/poison", Sign::Says("more than 4 times")),
        (StopsCounting, "broker/counting", Sign::Says("declares Exact")),
        (Reorders, "broker/order", Sign::Says("should have")),
        (Reorders, "order/blocked-key", Sign::Reordered),
        (HasNoDelay, "broker/delay", Sign::Says("declares delays")),
        (RetriesEarly, "ledger/two-attempts", Sign::Says("tried again after")),
        (DropsHeaders, "basics/round-trip", Sign::Says("changed on its way")),
        (AddsHeaders, "loops/many-rounds", Sign::Says("changed on its way")),
        (DamagesLargeBodies, "broker/size", Sign::Says("another body")),
    ];
    assert_caught(&cases, broker::suite).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_defect_of_a_store_is_caught() {
    use store::Defect::*;
    let cases = [
        (SkipsTheLedger, "ledger/lost-ack", Sign::Doubled),
        (SkipsTheLedger, "doubled/two-copies", Sign::Doubled),
        (SkipsTheLedger, "doubled/kill-at-each-step", Sign::Doubled),
        (IgnoresTheLine, "order/retry-keeps-order", Sign::Reordered),
        (IgnoresTombstones, "review/discard", Sign::Doubled),
        (RetriesEarly, "ledger/two-attempts", Sign::Says("tried again after")),
        (DropsRows, "ledger/straight-to-review", Sign::Lost),
        (PretendsToCommit, "basics/publish-first", Sign::Lost),
        (DropsFollowUps, "doubled/one-follow-up", Sign::Lost),
    ];
    assert_caught(&cases, store::suite).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_backend_passes() {
    let findings = Suite::new().absent("other", "start it").run(vec![Target::memory()]).await;
    let names: HashSet<_> = findings.scenarios.iter().map(|scenario| &scenario.name).collect();
    assert_eq!(findings.results.len(), 2 * names.len());
    let (memory, other) = findings.results.split_at(names.len());
    let failed: Vec<_> = memory.iter().filter(|cell| cell.verdict == Verdict::Failed).collect();
    assert!(failed.is_empty(), "{failed:#?}");
    assert!(
        memory.iter().filter(|cell| matches!(cell.verdict, Verdict::Native | Verdict::Emulated)).count()
            >= 60
    );
    assert!(other.iter().all(|cell| (cell.verdict, cell.how.as_str()) == (Verdict::NotRun, "start it")));
    let measured = &findings.brokers[0];
    assert!(measured.drain_rate.is_some() && measured.largest_body_bytes.is_some());
    assert!(!measured.latency_ms.is_empty() && !measured.redelivery_ms.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_run_leaves_nothing_behind() {
    let (broker, cancel) = (MemoryBroker::default(), CancellationToken::new());
    let (shared, trigger, made) = (broker.clone(), cancel.clone(), Arc::new(broker::Made::default()));
    let noted = made.clone();
    let suite = Suite::new()
        .connector(move |_| std::future::ready(Ok(broker::noting(shared.clone(), noted.clone()))))
        .cancel(cancel)
        .on_progress(move |progress| {
            if progress.cell.verdict != Verdict::NotRun {
                trigger.cancel();
            }
        });
    let results = suite.run(vec![Target::memory()]).await.results;
    let cancelled = |cell: &&Cell| cell.verdict == Verdict::NotRun && cell.how.contains("cancelled");
    assert!(results.iter().filter(cancelled).count() > results.len() / 2);
    assert!(results.iter().all(|cell| cell.verdict != Verdict::Failed), "{results:#?}");
    let made = made.lock().clone();
    assert!(!made.is_empty());
    for address in made {
        assert!(!broker.exists(&address).await.unwrap(), "{address:?}");
    }
}
