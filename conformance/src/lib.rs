//! The conformance suite of onceq: scenarios, faults, checker and reports.

mod connector;
mod findings;
mod suite;
mod target;

pub use connector::Connector;
pub use findings::{BrokerFindings, Cell, Findings, Promise, ScenarioInfo, Verdict};
pub use suite::{Progress, Suite, certify, serve_worker, serve_worker_with};
pub use target::{Control, Launcher, Target};
