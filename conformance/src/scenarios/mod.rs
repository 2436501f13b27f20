//! The scenarios, by section. Each file opens with its rows, and then plays them.
//!
//! A scenario checks only what is its own. After each, the stage waits for every confirmed message to
//! end, and the checker looks for what was lost, doubled or reordered.

mod basics;
mod broker;
mod doubled;
mod ledger;
mod loops;
mod loss;
mod measure;
mod order;
mod review;
mod stalls;

use crate::scenario::Scenario;

pub(crate) fn all() -> Vec<Scenario> {
    let sections = [
        ("basics", "Basics", basics::rows()),
        ("broker", "The broker beside the contract", broker::rows()),
        ("ledger", "Envelope, retry, ledger", ledger::rows()),
        ("review", "Review", review::rows()),
        ("loss", "Loss", loss::rows()),
        ("doubled", "Doubled effects", doubled::rows()),
        ("order", "Order", order::rows()),
        ("stalls", "Stalls", stalls::rows()),
        ("loops", "Loops, growth, strangers", loops::rows()),
        ("measure", "Measurements", measure::rows()),
    ];
    let mut all = Vec::new();
    for (prefix, group, rows) in sections {
        for mut row in rows {
            (row.info.name, row.info.group) = (format!("{prefix}/{}", row.info.name), group.into());
            all.push(row);
        }
    }
    all
}

/// What every section is written in.
mod words {
    pub(super) use std::time::Duration;

    pub(super) use anyhow::{Context, Result, bail, ensure};
    pub(super) use onceq::{Discard, ErrorKind, Message, Reason, Replay, Select};
    pub(super) use tokio::time::sleep;

    pub(super) use crate::Promise::*;
    pub(super) use crate::dialect::{Dialect, Feature};
    pub(super) use crate::history::Step::*;
    pub(super) use crate::scenario::{Kept, Scenario, emulated, native, not_run, row, unsupported};
    pub(super) use crate::stage::{Stage, StoreKind, errand, ids, numbered};
    pub(super) use crate::worker::{Cue, Handler, Role};

    /// How long a scenario watches for something that must not happen.
    pub(super) const A_WHILE: Duration = ms(1500);

    pub(super) const fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    /// Checks that a call failed with this kind of error.
    pub(super) fn refused<T>(what: &str, result: onceq::Result<T>, kind: ErrorKind) -> Result<()> {
        match result {
            Ok(_) => bail!("{what} succeeded, and should have failed as {kind:?}"),
            Err(error) if error.kind() == kind => Ok(()),
            Err(error) => bail!("{what} failed as {:?}, not as {kind:?}: {error}", error.kind()),
        }
    }
}
