//! The tables that several reports share: a column for each broker, in text that is not yet escaped.

use super::Report;
use super::tally::{PROMISES, Tally};
use super::text::{grouped, millis, period, quantile};
use crate::{BrokerFindings, ScenarioInfo};

pub(super) type Row = Vec<String>;

type Measure = (&'static str, fn(&BrokerFindings) -> Option<String>);

pub(super) const LIMITS: &[Measure] = &[
    ("largest body, in bytes", |it| it.largest_body_bytes.map(|bytes| grouped(bytes as f64))),
    ("retention limit (documented)", |it| it.retention_seconds.map(period)),
];

pub(super) const SPEEDS: &[Measure] = &[
    ("published per second", |it| it.publish_rate.map(grouped)),
    ("drained per second", |it| it.drain_rate.map(grouped)),
    ("latency when idle, median", |it| quantile(&it.latency_ms, 0.5).map(millis)),
    ("redelivery after a kill, median", |it| quantile(&it.redelivery_ms, 0.5).map(millis)),
    ("lateness of a delay, worst", |it| quantile(&lateness(it), 1.0).map(millis)),
];

pub(super) fn lateness(broker: &BrokerFindings) -> Vec<f64> {
    broker.delay_lateness_ms.iter().map(|&(_asked, late)| late).collect()
}

/// A promise that the run had scenarios for.
pub(super) struct Kept<'a> {
    pub(super) name: &'static str,
    pub(super) meaning: &'static str,
    /// One for each broker.
    pub(super) tallies: Vec<Tally<'a>>,
}

impl Report {
    pub(super) fn line(&self, first: &str, cell: impl Fn(&BrokerFindings) -> String) -> Row {
        [first.into()].into_iter().chain(self.findings.brokers.iter().map(cell)).collect()
    }

    pub(super) fn header(&self, first: &str) -> Row {
        self.line(first, |broker| broker.name.clone())
    }

    pub(super) fn verdicts(&self, scenario: &ScenarioInfo) -> Row {
        self.line(&scenario.name, |broker| self.verdict(broker, scenario).label().into())
    }

    pub(super) fn promises(&self) -> Vec<Kept<'_>> {
        let promises = PROMISES.into_iter().filter_map(|(promise, name, meaning)| {
            let about = |scenario: &ScenarioInfo| scenario.promises.contains(&promise);
            let tallies = self.findings.brokers.iter().map(|broker| self.tally(broker, about)).collect();
            self.findings.scenarios.iter().any(about).then_some(Kept { name, meaning, tallies })
        });
        promises.collect()
    }

    /// The rows that have a value for some broker.
    pub(super) fn measured(&self, measures: &[Measure]) -> Vec<Row> {
        let taken = measures.iter().filter(|(_, value)| self.examined().any(|it| value(it).is_some()));
        taken.map(|(name, value)| self.line(name, |it| value(it).unwrap_or_else(|| "-".into()))).collect()
    }

    /// The scenarios that looked at what the bare broker did.
    pub(super) fn bare_scenarios(&self) -> Vec<&ScenarioInfo> {
        self.findings.scenarios.iter().filter(|it| self.row(it).any(|cell| cell.bare.is_some())).collect()
    }
}
