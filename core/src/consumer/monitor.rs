//! What a running consumer tells the service around it: its health and its counts.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::rule::Outcome;
use crate::Queue;
use crate::telemetry::ConsumeMeters;

/// A handle on a consumer's health and counts. Get it from [`Consumer::monitor`](super::Consumer::monitor).
#[derive(Clone, Debug)]
pub struct Monitor(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    queue: String,
    problems: Mutex<[Option<String>; 4]>,
    received: AtomicU64,
    dropped: AtomicU64,
    outcomes: [AtomicU64; OUTCOMES.len()],
    meters: ConsumeMeters,
}

/// The label of each count, in the order of [`Monitor::count`].
const OUTCOMES: [&str; 6] = ["applied", "duplicate", "duplicate-new-id", "retry", "review", "waiting"];

/// What can be unwell.
#[derive(Clone, Copy, Debug)]
pub(super) enum Organ {
    Life,
    Broker,
    Store,
    Forwarding,
}

/// Whether a consumer can work, for a readiness probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// It is subscribed, and its store answers.
    Healthy,
    /// It cannot work now, for this reason. While it runs, it keeps trying.
    Unhealthy(String),
}

/// What a consumer has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages taken from the broker or the store.
    pub received: u64,
    /// Of those, the ones that it still holds.
    pub in_flight: u64,
    /// Effects applied.
    pub applied: u64,
    /// Duplicates suppressed.
    pub duplicates: u64,
    /// Of those, the ones whose effect a message with another id had applied.
    pub duplicates_with_new_id: u64,
    /// Temporary failures that will be tried again.
    pub retries: u64,
    /// Terminal records made.
    pub reviews: u64,
    /// Messages set to wait at no cost of an attempt: for their time, their turn, or a run alone.
    pub waits: u64,
}

impl Monitor {
    pub(super) fn new(queue: &Queue) -> Self {
        let meters = ConsumeMeters::new(queue.bus().capabilities().broker, queue.name(), &OUTCOMES);
        let problems =
            [Some("not running"), Some("not subscribed yet"), None, None].map(|p| p.map(Into::into));
        let (received, dropped, outcomes) = Default::default();
        let (queue, problems) = (queue.name().to_owned(), Mutex::new(problems));
        Self(Arc::new(Shared { queue, problems, received, dropped, outcomes, meters }))
    }

    /// Whether the consumer can work now.
    pub fn health(&self) -> Health {
        let problem = self.0.problems.lock().iter().flatten().next().cloned();
        problem.map_or(Health::Healthy, |problem| Health::Unhealthy(format!("{}: {problem}", self.0.queue)))
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let outcomes = self.0.outcomes.each_ref().map(|count| count.load(Relaxed));
        let ended = outcomes.iter().sum::<u64>() + self.0.dropped.load(Relaxed);
        let received = self.0.received.load(Relaxed);
        let [applied, same_id, duplicates_with_new_id, retries, reviews, waits] = outcomes;
        let (in_flight, duplicates) = (received.saturating_sub(ended), same_id + duplicates_with_new_id);
        Stats { received, in_flight, applied, duplicates, duplicates_with_new_id, retries, reviews, waits }
    }

    pub(super) fn meters(&self) -> &ConsumeMeters {
        &self.0.meters
    }

    pub(super) fn received(&self, messages: usize) {
        self.0.received.fetch_add(messages as u64, Relaxed);
        self.0.meters.consumed.increment(messages as u64);
    }

    pub(super) fn count(&self, outcome: Outcome) {
        let index = match outcome {
            Outcome::Applied => 0,
            Outcome::Duplicate { new_id } => 1 + usize::from(new_id),
            Outcome::Retry => 3,
            Outcome::Review => 4,
            Outcome::Waiting => 5,
            Outcome::Elsewhere => {
                self.0.dropped.fetch_add(1, Relaxed);
                return;
            }
        };
        self.0.outcomes[index].fetch_add(1, Relaxed);
        self.0.meters.outcomes[index].increment(1);
    }

    pub(super) fn stopping(&self) {
        self.0.problems.lock()[Organ::Life as usize] = Some("shutting down".into());
    }

    /// Everything that is still held has gone back.
    pub(super) fn stopped(&self) {
        self.0.dropped.fetch_add(self.stats().in_flight, Relaxed);
        self.0.problems.lock()[Organ::Life as usize] = Some("not running".into());
    }

    /// Logs only the change, so that an outage does not flood the log.
    pub(super) fn unwell(&self, organ: Organ, problem: impl fmt::Display) {
        let problem = problem.to_string();
        if self.0.problems.lock()[organ as usize].replace(problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!(queue = self.0.queue, problem, "the consumer is unhealthy, and keeps trying");
        }
    }

    pub(super) fn well(&self, organ: Organ) {
        if self.0.problems.lock()[organ as usize].take().is_some() {
            tracing::debug!(queue = self.0.queue, ?organ, "working");
        }
    }

    pub(super) fn is_unwell(&self, organ: Organ) -> bool {
        self.0.problems.lock()[organ as usize].is_some()
    }
}

impl Health {
    /// Whether it is [`Health::Healthy`].
    pub fn is_healthy(&self) -> bool {
        *self == Self::Healthy
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Healthy => f.write_str("healthy"),
            Self::Unhealthy(reason) => f.write_str(reason),
        }
    }
}
