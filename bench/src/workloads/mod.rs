//! The rows of the report, by family, and the methods that measure them.

mod cost;
mod growth;
mod rates;
mod table;
mod width;

use crate::contenders::Onceq;
use crate::trial::{Broker, Load, Method, Trial};

/// What a row compares: a figure of each [`Sample`](crate::trial::Sample).
#[derive(Clone, Copy)]
pub struct Figure {
    pub name: &'static str,
    pub unit: &'static str,
    pub more_is_better: bool,
}

impl Figure {
    const RATE: Self = Self::rate("rate", "messages/s");

    const fn rate(name: &'static str, unit: &'static str) -> Self {
        Self { name, unit, more_is_better: true }
    }

    const fn cost(name: &'static str, unit: &'static str) -> Self {
        Self { name, unit, more_is_better: false }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ours,
    Other,
    /// Shown, but no part of the ratio.
    Aside,
}

#[derive(Clone)]
pub struct Entry {
    pub who: &'static str,
    pub role: Role,
    pub trial: Trial,
}

#[derive(Clone)]
pub struct Workload {
    pub name: &'static str,
    pub broker: Broker,
    pub figure: Figure,
    pub target: &'static str,
    /// Whether it belongs to the main table.
    pub main: bool,
    pub rounds: usize,
    pub entries: Vec<Entry>,
}

impl Workload {
    fn new(name: &'static str, method: &'static dyn Method, broker: Broker, load: Load) -> Self {
        let trial = Trial { method, contender: &Onceq, broker, load };
        let entries = vec![Entry { who: "onceq", role: Role::Ours, trial }];
        Self { name, broker, figure: Figure::RATE, target: "", main: false, rounds: 3, entries }
    }

    /// Adds an entry whose trial is onceq's, with a change.
    fn with(mut self, role: Role, who: &'static str, change: impl FnOnce(&mut Trial)) -> Self {
        let mut trial = self.entries[0].trial;
        change(&mut trial);
        self.entries.push(Entry { who, role, trial });
        self
    }

    fn figure(self, figure: Figure) -> Self {
        Self { figure, ..self }
    }

    fn target(self, target: &'static str) -> Self {
        Self { target, ..self }
    }

    /// For one that takes long to set up, or hardly varies.
    fn once(self) -> Self {
        Self { rounds: 1, ..self }
    }
}

pub fn all(scale: f64) -> Vec<Workload> {
    let mut workloads = [table::all(), cost::all(), growth::all(), width::all(), rates::all()].concat();
    for entry in workloads.iter_mut().flat_map(|workload| &mut workload.entries) {
        entry.trial.load = entry.trial.load.scaled(scale);
    }
    workloads
}
