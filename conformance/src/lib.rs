//! The conformance suite of onceq: scenarios, faults, checker and reports.

mod findings;
mod target;

pub use findings::{BrokerFindings, Cell, Findings, Promise, ScenarioInfo, Verdict};
pub use target::{Control, Launcher, Target};
