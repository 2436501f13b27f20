//! What a worker and the suite say to each other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::history::Event;

/// What a worker does after a step. All but `Go` and `Refuse` are for a handler that has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cue {
    Go,
    /// The publish or the acknowledgement fails, and does not reach the broker.
    Refuse,
    /// It applies the effect after this long.
    Take(Duration),
    Temporary,
    Permanent,
    /// It applies the effect, and says that it does not know whether it has.
    Unknown,
    Panic,
    /// Its worker is killed on the spot.
    Die,
    /// It writes its effect, ignores an SQL error, and returns `Ok`.
    Swallow,
    FollowUp,
    FollowUpAndFail,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// Steps that wait for the cues with this number.
    Steps(u64, Vec<Event>),
    /// With how many duplicates under a new id the engine says that it suppressed.
    Ended(Result<u64, String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Cues(u64, Vec<Cue>),
    Stop,
}

/// The worker's end.
#[derive(Clone, Debug)]
pub(super) struct Line {
    pub stop: CancellationToken,
    reports: UnboundedSender<Report>,
    asked: Arc<AtomicU64>,
    waiting: Arc<Mutex<HashMap<u64, oneshot::Sender<Vec<Cue>>>>>,
}

impl Line {
    pub(super) fn open(mut orders: UnboundedReceiver<Order>, reports: UnboundedSender<Report>) -> Self {
        let (stop, asked, waiting) = Default::default();
        let line = Self { stop, reports, asked, waiting };
        let (stop, waiting) = (line.stop.clone(), line.waiting.clone());
        tokio::spawn(async move {
            while let Some(order) = orders.recv().await {
                match order {
                    Order::Cues(number, cues) => drop(waiting.lock().remove(&number).map(|to| to.send(cues))),
                    Order::Stop => stop.cancel(),
                }
            }
        });
        line
    }

    /// Returns a cue for each step, once they are in the history.
    pub(super) async fn tell(&self, steps: Vec<Event>) -> Vec<Cue> {
        if steps.is_empty() {
            return Vec::new();
        }
        let (number, (sender, cues)) = (self.asked.fetch_add(1, Relaxed), oneshot::channel());
        self.waiting.lock().insert(number, sender);
        let _ = self.reports.send(Report::Steps(number, steps));
        cues.await.unwrap_or_default()
    }

    /// For a step that cannot wait.
    pub(super) fn mention(&self, step: Event) {
        let _ = self.reports.send(Report::Steps(self.asked.fetch_add(1, Relaxed), vec![step]));
    }

    pub(super) fn end(&self, result: Result<u64, String>) {
        let _ = self.reports.send(Report::Ended(result));
    }
}
