//! One broker under examination: it plays a scenario there, has it judged, and makes a cell of that.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::join_all;
use onceq::backend::Backend;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::checker::{Judgement, judge};
use crate::dialect::Dialect;
use crate::scenario::{Company, Kept, Scenario, Stores, not_run};
use crate::stage::{PostgresServer, Props, Stage, Stall, StoreKind};
use crate::worker::Kit;
use crate::{BrokerFindings, Cell, Launcher, Target, Verdict};

/// Stages mostly wait, so there are many more of them than cores.
const STAGES: usize = 20;
/// Each takes about six connections, of the 100 that Postgres allows by default.
const POSTGRES_STAGES: usize = 9;
const TICK: Duration = Duration::from_millis(10);
const LONGEST_DOOR_WAIT: Duration = Duration::from_secs(3);
/// A scenario may take this many times the bound of one wait.
const WAITS: u32 = 6;

pub(crate) struct Site {
    pub target: Target,
    pub dialect: Dialect,
    /// The suite's own connection. Each worker has another.
    pub backend: Arc<dyn Backend>,
    pub kit: Kit,
    /// With why it cannot be used, if it was given and does not answer.
    pub postgres: Option<Result<PostgresServer, String>>,
    /// The bound of one wait.
    pub patience: Duration,
    pub findings: Mutex<BrokerFindings>,
    cancel: CancellationToken,
    stages: Semaphore,
    postgres_stages: Semaphore,
    door: tokio::sync::Mutex<()>,
}

/// One scenario with one store.
struct Run {
    store: Option<StoreKind>,
    kept: Kept,
    judgement: Judgement,
    bare: Option<String>,
    evidence: Vec<String>,
    seconds: f64,
}

impl Site {
    pub(crate) async fn connect(
        mut target: Target,
        kit: Kit,
        postgres: Option<Result<PostgresServer, String>>,
        patience: Duration,
        cancel: CancellationToken,
    ) -> Result<Arc<Self>> {
        if target.url.starts_with("memory:") {
            // Only a broker with a name is the same for every connection.
            (target.url, target.launcher) = ("memory://conformance".into(), Launcher::InProcess);
        }
        let backend = kit.connector.connect(target.url.parse()?).await?;
        let capabilities = backend.capabilities();
        let findings = Mutex::new(BrokerFindings {
            name: target.name.clone(),
            server: target.server.clone().unwrap_or_else(|| capabilities.server.clone()),
            launcher: Some(target.launcher),
            emulator: target.emulator,
            retention_seconds: capabilities.retention.map(|retention| retention.as_secs()),
            ..BrokerFindings::default()
        });
        let dialect = Dialect::of(&target.url);
        let (stages, postgres_stages) = (Semaphore::new(STAGES), Semaphore::new(POSTGRES_STAGES));
        let site = Self {
            target,
            dialect,
            backend,
            kit,
            postgres,
            patience,
            findings,
            cancel,
            stages,
            postgres_stages,
            door: Default::default(),
        };
        Ok(Arc::new(site))
    }

    pub(crate) fn is_in_process(&self) -> bool {
        self.target.launcher == Launcher::InProcess
    }

    pub(crate) async fn examine(self: &Arc<Self>, scenario: &Arc<Scenario>) -> Cell {
        let postgres = self.postgres.as_ref().map(|_| StoreKind::Postgres);
        let stores = match scenario.stores {
            Stores::None => vec![None],
            Stores::WithAndWithout => vec![None, postgres.or(Some(StoreKind::Sqlite))],
            Stores::Each => postgres.into_iter().chain([StoreKind::Sqlite]).map(Some).collect(),
        };
        let run = |store| async move {
            let run = tokio::spawn(self.clone().run(scenario.clone(), store));
            run.await.unwrap_or_else(|bug| std::panic::resume_unwind(bug.into_panic()))
        };
        let mut runs = Vec::new();
        for together in stores.chunks(if scenario.company == Company::Alone { 1 } else { stores.len() }) {
            runs.extend(join_all(together.iter().copied().map(run)).await);
        }
        let mut cell = merge(&self.target.name, scenario, runs);
        if scenario.stores == Stores::Each && postgres.is_none() && !cell.stores.is_empty() {
            cell.evidence.push("It ran on SQLite alone, because the suite was given no Postgres.".into());
        }
        cell
    }

    async fn run(self: Arc<Self>, scenario: Arc<Scenario>, store: Option<StoreKind>) -> Run {
        let connections = u32::from(store == Some(StoreKind::Postgres));
        let _room = (self.postgres_stages.acquire_many(connections).await, self.stages.acquire().await);
        self.cancel.run_until_cancelled(self.await_a_lull()).await;
        let (props, began) = (Props::new(self.clone()), Instant::now());
        let played = self.cancel.run_until_cancelled(self.play(&props, &scenario, store)).await;
        let played = played.unwrap_or_else(|| not_run(CANCELLED));
        let cut_short = played.as_ref().is_err_and(|error| !error.is::<Stall>());
        let mut judgement = props.script.read(|history| judge(history, cut_short));
        let mut evidence = std::mem::take(&mut *props.notes.lock());

        let failed = |how| Kept { verdict: Verdict::Failed, how };
        let kept = match played.map_err(|error| error.downcast::<Kept>()) {
            Ok(kept) => judgement.faults.first().cloned().map_or(kept, failed),
            Err(Err(error)) => failed(format!("{error:#}")),
            Err(Ok(untried)) => {
                judgement = Judgement::default();
                untried
            }
        };
        if kept.verdict == Verdict::Failed {
            evidence.extend(judgement.faults.iter().take(5).cloned());
            evidence.extend(props.script.read(|history| history.evidence(&kept.how)));
        } else if matches!(kept.verdict, Verdict::Native | Verdict::Emulated) {
            evidence.extend(props.script.read(|history| judgement.summary(history)));
        }
        evidence.extend(props.strike().await);
        Run {
            store,
            kept,
            judgement,
            bare: props.bare.lock().take(),
            evidence,
            seconds: began.elapsed().as_secs_f64(),
        }
    }

    /// Stages start one at a time, and only while timers are on time. On a busy machine fewer then run at
    /// once, where a fixed number would starve each other's leases.
    async fn await_a_lull(&self) {
        let _turn = self.door.lock().await;
        let began = Instant::now();
        let mut punctual = 0;
        while punctual < 3 && began.elapsed() < LONGEST_DOOR_WAIT {
            let asked = Instant::now();
            sleep(TICK).await;
            punctual = if asked.elapsed() < 2 * TICK { punctual + 1 } else { 0 };
        }
    }

    async fn play(&self, props: &Arc<Props>, scenario: &Scenario, store: Option<StoreKind>) -> Result<Kept> {
        let overdue = |_| anyhow!("it did not end within {:?}", self.patience * WAITS);
        let stage = timeout(self.patience * WAITS, Stage::set(props.clone(), scenario, store));
        let stage = stage.await.map_err(overdue)??;
        let play = async {
            let kept = (scenario.play)(stage.clone()).await?;
            stage.finish().await.map(|()| kept)
        };
        let played =
            timeout(self.patience * WAITS, AssertUnwindSafe(play).catch_unwind()).await.map_err(overdue);
        let played = played.and_then(|ended| ended.unwrap_or_else(|_| Err(anyhow!("it panicked"))));
        props.dismiss_workers().await;
        let stock = stage.soon("the records in review", stage.take_stock()).await.flatten();
        played.and_then(|kept| stock.map(|()| kept))
    }
}

pub(crate) const CANCELLED: &str = "the run was cancelled";

impl Cell {
    pub(crate) fn not_run(broker: &str, scenario: &Scenario, why: &str) -> Self {
        Self {
            broker: broker.into(),
            scenario: scenario.info.name.clone(),
            verdict: Verdict::NotRun,
            how: why.into(),
            lost: 0,
            duplicated: 0,
            reordered: 0,
            bare: None,
            stores: Vec::new(),
            evidence: Vec::new(),
            seconds: 0.0,
        }
    }
}

/// The worst run speaks for the cell. A run with no store shows the broker best, so it outranks the others
/// that passed.
fn merge(broker: &str, scenario: &Scenario, runs: Vec<Run>) -> Cell {
    let weight = |run: &&Run| match run.kept.verdict {
        Verdict::Failed => 0,
        Verdict::NotRun => 1,
        Verdict::Native | Verdict::Emulated => 2,
        Verdict::Unsupported => 3,
    };
    let Kept { verdict, how } = &runs.iter().min_by_key(weight).expect("a scenario has a run").kept;
    let mut cell = Cell { verdict: *verdict, ..Cell::not_run(broker, scenario, how) };
    let several = runs.len() > 1;
    for Run { store, kept, judgement, bare, evidence, seconds } in runs {
        let (store, label) = match store {
            None => ("none", "With no store"),
            Some(StoreKind::Postgres) => ("postgres", "On Postgres"),
            Some(StoreKind::Sqlite) => ("sqlite", "On SQLite"),
        };
        if !matches!(kept.verdict, Verdict::NotRun | Verdict::Unsupported) {
            cell.stores.push(store.into());
        }
        if several && (kept.how != cell.how || !evidence.is_empty()) {
            cell.evidence.push(format!("{label}: {}", kept.how));
        }
        cell.evidence.extend(evidence);
        cell.bare = cell.bare.or(bare);
        cell.lost += judgement.lost;
        cell.duplicated += judgement.duplicated;
        cell.reordered += judgement.reordered;
        cell.seconds = cell.seconds.max(seconds);
    }
    cell
}
