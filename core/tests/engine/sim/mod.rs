//! A deterministic simulation. A seed draws a [`plan`]; the [`cast`] plays it on virtual time, with the
//! real engine over a faulty [`broker`] and [`store`]; and [`checks`] judges the [`history`].
//!
//! `ONCEQ_SIM_SEEDS=20000` runs more seeds. `ONCEQ_SIM_SEED=7` runs one, and prints its whole history.

mod broker;
mod cast;
mod checks;
mod handlers;
mod history;
mod plan;
mod scenes;
mod store;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use checks::{Promise, Violation};
use history::{Event, What};
use parking_lot::Mutex;
use plan::{Fault, Plan, Sabotage};
use world::World;

const USUAL_SEEDS: u64 = 400;

struct Run {
    seed: u64,
    plan: Plan,
    history: Vec<Event>,
}

impl Run {
    fn new(seed: u64) -> Self {
        Self::edited(seed, |_| {})
    }

    fn edited(seed: u64, edit: impl FnOnce(&mut Plan)) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async {
            let world = World::new(seed, edit);
            cast::play(&world).await;
            Self { seed, plan: world.plan.clone(), history: std::mem::take(&mut world.history.lock()) }
        })
    }

    fn violation(&self) -> Option<Violation> {
        checks::check(&self.plan, &self.history).err()
    }

    /// The offending message's history, among the faults of the processes that had it.
    fn report(&self, Violation { promise, message, why }: Violation) -> String {
        let Self { seed, plan, history } = self;
        let nodes: BTreeSet<_> = history.iter().filter(|e| e.message == message).map(|e| e.node).collect();
        let matters = |event: &&Event| match event.what {
            What::Fault(Fault::BrokerOutage | Fault::StoreOutage) => true,
            What::Fault(_) | What::FrozenUntil(_) | What::Killed => nodes.contains(&event.node),
            _ => message.is_some() && event.message == message,
        };
        let events: String = history.iter().filter(matters).map(|event| format!("{event}\n")).collect();
        let spec =
            message.map(|message| format!("m{message}: {:?}\n", plan.messages[message])).unwrap_or_default();
        format!("ONCEQ_SIM_SEED={seed} breaks {promise:?}: {why}\n{:?}\n{spec}{events}", plan.settings)
    }
}

fn number_from(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|value| value.parse().expect(variable))
}

fn on_every_core(seeds: Range<u64>, run: impl Fn(u64) + Sync) {
    let seeds = Mutex::new(seeds);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| std::iter::from_fn(|| seeds.lock().next()).for_each(&run));
        }
    });
}

/// The name under which an event counts in the totals.
fn label(what: &What) -> Option<String> {
    match what {
        What::Fault(fault) => Some(format!("{fault:?}")),
        What::Reviewed { reason, .. } => Some(format!("review: {reason}")),
        What::Decided { action, skipped_gap } => {
            Some(format!("{action:?}{}", if *skipped_gap { " past a gap" } else { "" }))
        }
        What::Submitted | What::Applied | What::Killed | What::Charged | What::Echoed => {
            Some(format!("{what:?}"))
        }
        _ => None,
    }
}

#[test]
fn the_contract_holds_in_every_world() {
    if let Some(seed) = number_from("ONCEQ_SIM_SEED") {
        let run = Run::new(seed);
        run.plan.messages.iter().enumerate().for_each(|(at, spec)| println!("m{at}: {spec:?}"));
        run.history.iter().for_each(|event| println!("{event}"));
        return run.violation().map_or((), |violation| panic!("{}", run.report(violation)));
    }
    let seeds = number_from("ONCEQ_SIM_SEEDS").unwrap_or(USUAL_SEEDS);
    let (totals, failures) = (Mutex::new(BTreeMap::<_, u64>::new()), Mutex::new(BTreeMap::new()));
    on_every_core(0..seeds, |seed| {
        let run = Run::new(seed);
        let failure = run.violation().map(|violation| (seed, (violation.promise, run.report(violation))));
        failures.lock().extend(failure);
        let mut totals = totals.lock();
        run.history
            .iter()
            .filter_map(|event| label(&event.what))
            .for_each(|label| *totals.entry(label).or_default() += 1);
    });
    let (totals, failures) = (totals.into_inner(), failures.into_inner());
    println!("{seeds} seeds: {totals:#?}");
    if let Some((_, report)) = failures.values().next() {
        let broken: Vec<_> = failures.iter().map(|(seed, (promise, _))| (seed, promise)).take(100).collect();
        panic!("{report}\n{} seeds fail: {broken:?}", failures.len());
    }
    for (fault, _) in Fault::CHANCES {
        assert!(seeds < USUAL_SEEDS || totals.contains_key(&format!("{fault:?}")), "{fault:?} never struck");
    }
}

#[test]
fn a_seed_replays_exactly() {
    on_every_core(0..number_from("ONCEQ_SIM_SEEDS").unwrap_or(USUAL_SEEDS) / 10, |seed| {
        let (first, second) = (Run::new(seed).history, Run::new(seed).history);
        assert_eq!(first.iter().zip(&second).find(|(one, other)| one != other), None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    });
}

#[test]
fn the_checks_notice_a_broker_or_store_that_breaks_its_word() {
    for (sabotage, promise) in [
        (Sabotage::ConfirmWithoutStoring, Promise::NothingLost),
        (Sabotage::ForgetTheLedger, Promise::NoEffectTwice),
        (Sabotage::HideTheLine, Promise::KeyOrder),
        (Sabotage::HideTombstones, Promise::DiscardIsFinal),
        (Sabotage::CutWaitsShort, Promise::NothingEarly),
        (Sabotage::ForgetStarts, Promise::DeliveryLimit),
        (Sabotage::InflateStarts, Promise::FairVerdict),
        (Sabotage::DeliverTooMany, Promise::Bounds),
        (Sabotage::SplitTheProcess, Promise::SuspectsAlone),
        (Sabotage::ReverseTheOutbox, Promise::OutboxOrder),
        (Sabotage::NeverWake, Promise::Finishes),
    ] {
        let breaks = |seed| {
            Run::edited(seed, |plan| plan.sabotage = Some(sabotage))
                .violation()
                .is_some_and(|found| found.promise == promise)
        };
        assert!((0..USUAL_SEEDS).any(breaks), "no check noticed {sabotage:?}");
    }
}
