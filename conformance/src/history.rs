//! What happened in a scenario, as its handlers, its wrappers and the effect table saw it.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Stands for the id of a message that has none.
pub(crate) const NO_ID: &str = "-";

/// A step in the life of a message, in the usual order, and then those in the life of a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Step {
    Published,
    Received,
    /// A transaction is about to begin.
    Opening,
    Claimed,
    Started,
    /// Outside the store: as the handler does it. Inside: once its row can be read.
    Effect,
    Returned,
    Cancelled,
    Committing,
    Committed,
    /// It waits in the store.
    Stored,
    Sending,
    Sent,
    /// The worker says that it is in review.
    Parked,
    Acking,
    Acked,
    Released,
    /// A gate of the script has caught it.
    Held,
    /// The scenario has read its record, and so expects one.
    Examined,
    /// Its record was listed when the scenario ended.
    InReview,
    Discarded,

    Healthy,
    Unhealthy,
    Stopped,
    Died,
    Fault,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Event {
    /// Since the scenario began, by the suite's clock. A worker waits until its event is recorded.
    pub at: Duration,
    /// 0 is the suite itself.
    pub worker: usize,
    pub queue: String,
    /// Empty for a step of a worker.
    pub id: String,
    pub step: Step,
    pub note: String,
}

/// A message that someone tried to publish.
#[derive(Clone, Debug)]
pub(crate) struct Sent {
    pub queue: String,
    pub id: String,
    pub effect_key: String,
    /// Its sequence key, on an ordered queue.
    pub key: Option<String>,
    pub sequence: Option<u64>,
    /// If not, it may have arrived, and nothing is promised.
    pub confirmed: bool,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    /// In the order of publishing.
    pub sent: Vec<Sent>,
    /// Whether an effect may happen again: it is promised only at least once, and a fault was made.
    pub may_repeat: bool,
    events: Vec<Event>,
    by_id: HashMap<String, Vec<usize>>,
}

impl Event {
    pub(crate) fn new(queue: &str, id: &str, step: Step, note: impl Into<String>) -> Self {
        Self { at: Duration::ZERO, worker: 0, queue: queue.into(), id: id.into(), step, note: note.into() }
    }
}

impl History {
    pub(crate) fn push(&mut self, event: Event) {
        self.by_id.entry(event.id.clone()).or_default().push(self.events.len());
        self.events.push(event);
    }

    pub(crate) fn events(&self) -> &[Event] {
        &self.events
    }

    /// Each time that a message took a step.
    pub(crate) fn of(&self, id: &str, step: Step) -> impl Iterator<Item = &Event> {
        let own = self.by_id.get(id).into_iter().flatten();
        own.map(|&at| &self.events[at]).filter(move |event| event.step == step)
    }

    /// Each time that any message took a step.
    pub(crate) fn every(&self, step: Step) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(move |event| event.step == step)
    }

    pub(crate) fn has(&self, id: &str, step: Step) -> bool {
        self.of(id, step).next().is_some()
    }

    /// The events of the first message that `complaint` names, among those of the workers. If it names
    /// none, the last events of all.
    pub(crate) fn evidence(&self, complaint: &str) -> Vec<String> {
        const LINES: usize = 60;
        let mut words = complaint.split(|c: char| !c.is_alphanumeric() && c != '-');
        let named = words.find(|word| !word.is_empty() && self.by_id.contains_key(*word));
        let concerns = |event: &&Event| named.is_none_or(|id| event.id == id || event.id.is_empty());
        let events: Vec<_> = self.events.iter().filter(concerns).collect();
        events[events.len().saturating_sub(LINES)..].iter().map(ToString::to_string).collect()
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = if self.worker == 0 { "suite".to_owned() } else { format!("worker {}", self.worker) };
        let place = if self.id.is_empty() { String::new() } else { format!("{}/{} ", self.queue, self.id) };
        let note = if self.note.is_empty() { String::new() } else { format!(" ({})", self.note) };
        write!(f, "{:.3} s, {who}: {place}{:?}{note}", self.at.as_secs_f64(), self.step)
    }
}
