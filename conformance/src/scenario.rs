//! What a scenario is: a row of the table, and the function that plays it.

use std::fmt;

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::stage::Stage;
use crate::{Promise, ScenarioInfo, Verdict};

pub(crate) struct Scenario {
    pub info: ScenarioInfo,
    pub stores: Stores,
    pub ordered: bool,
    /// Its workers are processes with short leases, wherever the broker is outside this one.
    pub kills: bool,
    /// Its workers reach the broker by a cable that it can cut.
    pub cuts: bool,
    /// Only a full run has it.
    pub slow: bool,
    pub company: Company,
    pub play: Box<dyn Fn(Stage) -> BoxFuture<'static, Result<Kept>> + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    None,
    /// Once with none, and once with one.
    WithAndWithout,
    /// On Postgres, and on SQLite.
    Each,
}

/// What may run beside a scenario. They take their turns in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Company {
    Crowd,
    /// It times something, or must keep a short lease, so only others that mostly wait.
    Calm,
    /// It measures a rate, takes all that the machine has, or restarts the broker.
    Alone,
}

/// How a scenario ended. As an error, it ends one that cannot be tried.
#[derive(Debug)]
pub(crate) struct Kept {
    pub verdict: Verdict,
    pub how: String,
}

/// A row with no store, on an unordered queue.
pub(crate) fn row<F>(name: &str, play: fn(Stage) -> F, promises: &[Promise]) -> Scenario
where
    F: Future<Output = Result<Kept>> + Send + 'static,
{
    let (group, action, expects) = Default::default();
    Scenario {
        info: ScenarioInfo { name: name.into(), group, action, expects, promises: promises.into() },
        stores: Stores::None,
        ordered: false,
        kills: false,
        cuts: false,
        slow: false,
        company: Company::Crowd,
        play: Box::new(move |stage| play(stage).boxed()),
    }
}

impl Scenario {
    pub(crate) fn does(mut self, action: &str) -> Self {
        self.info.action = action.into();
        self
    }

    pub(crate) fn expects(mut self, result: &str) -> Self {
        self.info.expects = result.into();
        self
    }

    pub(crate) fn with_and_without_store(self) -> Self {
        Self { stores: Stores::WithAndWithout, ..self }
    }

    pub(crate) fn on_each_store(self) -> Self {
        Self { stores: Stores::Each, ..self }
    }

    /// An ordered queue needs a store.
    pub(crate) fn ordered(self) -> Self {
        Self { ordered: true, ..self.on_each_store() }
    }

    pub(crate) fn kills(self) -> Self {
        Self { kills: true, ..self }
    }

    pub(crate) fn cuts(self) -> Self {
        Self { cuts: true, ..self }
    }

    pub(crate) fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    pub(crate) fn calm(self) -> Self {
        Self { company: Company::Calm, ..self }
    }

    pub(crate) fn alone(self) -> Self {
        Self { company: Company::Alone, ..self }
    }
}

pub(crate) fn native(how: impl Into<String>) -> Result<Kept> {
    Ok(Kept { verdict: Verdict::Native, how: how.into() })
}

pub(crate) fn emulated(how: impl Into<String>) -> Result<Kept> {
    Ok(Kept { verdict: Verdict::Emulated, how: how.into() })
}

pub(crate) fn unsupported<T>(why: &str) -> Result<T> {
    Err(Kept { verdict: Verdict::Unsupported, how: why.into() }.into())
}

pub(crate) fn not_run<T>(why: &str) -> Result<T> {
    Err(Kept { verdict: Verdict::NotRun, how: why.into() }.into())
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.how)
    }
}

impl std::error::Error for Kept {}
