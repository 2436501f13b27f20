//! Outcomes with no store: the message is published again with its counters, to wait on the broker, and
//! the delivery is acknowledged once that is confirmed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::engine::Engine;
use super::job::{Job, Origin};
use super::monitor::Organ;
use super::rule::{Case, Outcome, Sentence};
use crate::backend::Part;
use crate::{Message, Progress, Record, hop};

/// A job, and the copy that takes its place.
pub(super) struct Forward {
    job: Job,
    outcome: Outcome,
    copy: Arc<Message>,
}

impl Engine {
    pub(super) async fn forward(&self, jobs: Vec<Job>) {
        let mut batches: Vec<(Part, Vec<Forward>)> = Vec::new();
        for (part, forward) in jobs.into_iter().filter_map(|job| self.destination(job)) {
            match batches.iter_mut().find(|(known, _)| *known == part) {
                Some((_, batch)) => batch.push(forward),
                None => batches.push((part, vec![forward])),
            }
        }
        join_all(batches.into_iter().map(|(part, batch)| self.send_copies(part, batch))).await;
    }

    /// Returns `None` for a job that waits in the process, or need not wait any more.
    fn destination(&self, mut job: Job) -> Option<(Part, Forward)> {
        let (bus, policy) = (self.settings.queue.bus(), &self.settings.policy);
        let Case { message, attempts, starts, early, result, .. } = &job.case;
        let mut progress = Progress { attempts: *attempts, starts: *starts, ..Progress::default() };
        let (part, outcome) = match (early, result) {
            (Some(when_held), _) => {
                let Some(wait) = hop::remaining(message, bus) else {
                    job.case.early = None;
                    self.schedule.put_back(vec![job]);
                    return None;
                };
                if let Some(hold) = hop::hold(wait, bus).filter(|_| !when_held.is_zero()) {
                    // Zero marks it as held once: if it is still early after that, it takes a hop.
                    job.case.early = Some(Duration::ZERO);
                    self.put_back_after(hold, vec![job]);
                    return None;
                }
                progress.due = message.progress.due;
                (hop::part(wait, bus), Outcome::Waiting)
            }
            (None, Some(Err(failure))) => {
                let Sentence { attempts, retry_after, verdict } = policy.sentence(&job.case, failure);
                progress.attempts = attempts;
                progress.due = Some(bus.now() + retry_after.unwrap_or_default());
                progress.verdict = retry_after.is_none().then(|| Box::new(verdict));
                retry_after
                    .map_or((Part::Review, Outcome::Review), |wait| (hop::part(wait, bus), Outcome::Retry))
            }
            (None, _) => match policy.conviction(&job.case) {
                Some(verdict) => {
                    (progress.due, progress.verdict) = (Some(bus.now()), Some(Box::new(verdict)));
                    (Part::Review, Outcome::Review)
                }
                None => (Part::Isolation, Outcome::Waiting),
            },
        };
        let copy = Arc::new(Message { progress, ..Message::clone(message) });
        Some((part, Forward { job, outcome, copy }))
    }

    async fn send_copies(&self, part: Part, batch: Vec<Forward>) {
        let (queue, monitor) = (&self.settings.queue, &self.settings.monitor);
        let copies: Vec<_> = batch.iter().map(|forward| forward.copy.clone()).collect();
        // No suspect may start here before the copies that it replaces are acked: its crash would double it.
        let isolates = part == Part::Isolation && batch.iter().all(|forward| forward.job.dock.is_none());
        let company = if isolates { Some(self.settings.process.share().await) } else { None };
        let results = queue.forward(part, &copies).await;
        match results.iter().find_map(|result| result.as_ref().err()) {
            Some(error) => {
                monitor.unwell(Organ::Forwarding, format_args!("cannot publish to {part:?}: {error}"))
            }
            None => monitor.well(Organ::Forwarding),
        }
        let (mut unsent, mut records, mut acks) = (Vec::new(), Vec::new(), Vec::new());
        for (Forward { mut job, outcome, copy }, result) in batch.into_iter().zip(results) {
            if result.is_ok() {
                records.extend((outcome == Outcome::Review).then(|| Record::from_broker(queue, copy)));
                if let (true, Origin::Broker(receipt)) = (isolates, &mut job.origin) {
                    acks.push(receipt.told());
                }
                self.end(job, outcome);
            } else {
                unsent.push(job);
            }
        }
        join_all(acks).await;
        drop(company);
        if part == Part::Isolation {
            self.suspects_sent.notify_one();
        }
        self.set_back(unsent);
        self.announce(records).await;
    }
}
