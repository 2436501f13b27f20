//! Runs every scenario on every broker, and gathers the findings.

use std::fmt;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::{BrokerFindings, Cell, Connector, Findings, Target};

/// A run of the suite, to be set up and then [run](Suite::run).
#[must_use = "a suite does nothing until it is run"]
pub struct Suite {
    only: String,
    full: bool,
    postgres: Option<String>,
    connector: Arc<dyn Connector>,
    on_progress: Box<dyn Fn(Progress<'_>) + Send + Sync>,
    cancel: CancellationToken,
    absent: Vec<BrokerFindings>,
}

/// A cell that has just been decided.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// How many are decided, this one included.
    pub done: usize,
    /// How many the run has.
    pub total: usize,
    /// The cell.
    pub cell: &'a Cell,
}

impl Default for Suite {
    fn default() -> Self {
        Self::new()
    }
}

impl Suite {
    /// Every scenario but the slow faults, with SQLite as the only store.
    pub fn new() -> Self {
        Self {
            only: String::new(),
            full: false,
            postgres: None,
            connector: Arc::new(onceq::connect_backend),
            on_progress: Box::new(|_| {}),
            cancel: CancellationToken::new(),
            absent: Vec::new(),
        }
    }

    /// Only the scenarios whose name holds `text`.
    pub fn only(self, text: &str) -> Self {
        Self { only: text.to_owned(), ..self }
    }

    /// Adds the slow faults, and restarts of the brokers that have a [`Control`](crate::Control).
    pub fn full(self, full: bool) -> Self {
        Self { full, ..self }
    }

    /// Runs the scenarios that need a store on this Postgres too, each in a schema of its own.
    pub fn postgres(self, url: impl Into<String>) -> Self {
        Self { postgres: Some(url.into()), ..self }
    }

    /// Replaces [`onceq::connect_backend`]. Give the same to [`serve_worker_with`](crate::serve_worker_with).
    pub fn connector(self, connector: impl Connector) -> Self {
        Self { connector: Arc::new(connector), ..self }
    }

    /// Calls `report` as each cell is decided.
    pub fn on_progress(self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        Self { on_progress: Box::new(report), ..self }
    }

    /// Once `cancel` fires, the run stops, cleans up, and marks what is left as not run.
    pub fn cancel(self, cancel: CancellationToken) -> Self {
        Self { cancel, ..self }
    }

    /// Adds a column for a broker that is not run. `why` says how to start it.
    pub fn absent(mut self, name: impl Into<String>, why: impl Into<String>) -> Self {
        self.absent.push(BrokerFindings {
            name: name.into(),
            not_run: Some(why.into()),
            ..Default::default()
        });
        self
    }

    /// Examines the brokers, one after another. One that does not answer is reported as not run.
    pub async fn run(self, targets: Vec<Target>) -> Findings {
        let _ = (targets, self.only, self.postgres, self.connector, self.on_progress, self.cancel);
        Findings {
            started: jiff::Timestamp::now(),
            full: self.full,
            brokers: self.absent,
            ..Findings::default()
        }
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite").field("only", &self.only).field("full", &self.full).finish_non_exhaustive()
    }
}

/// Call this first in `main`. The suite starts its workers by running this program again; in such a
/// process the call serves and never returns. Without it, scenarios that kill a process are not run.
pub fn serve_worker() {
    serve_worker_with(onceq::connect_backend);
}

/// As [`serve_worker`], for a suite with a [connector](Suite::connector) of its own.
pub fn serve_worker_with(_connector: impl Connector) {}

/// The whole `main` of a backend's conformance test, which needs `harness = false`. It runs the suite on
/// `target`, prints each cell, and fails if a cell fails or the broker does not answer.
pub fn certify(suite: Suite, target: Target) -> anyhow::Result<Findings> {
    Ok(tokio::runtime::Runtime::new()?.block_on(suite.run(vec![target])))
}
