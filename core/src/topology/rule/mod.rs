//! Decides, with no I/O, what one cycle does to one queue.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::model::Wanted;
use super::state::{Phase, Record};
use super::{Change, Event};
use crate::backend::{Counts, Survey};
use crate::store::Backlog;

/// A deletion is given up after this long, and after twice as long its reconciler is taken for dead.
pub(super) const DELETE_TIMEOUT: Duration = Duration::from_secs(60);
/// The least time between the two counts, however fresh they are.
const RECOUNT: Duration = Duration::from_secs(1);

/// What holds for all queues of a cycle.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) now: Timestamp,
    pub(super) grace: Duration,
    /// False on a verify-only bus.
    pub(super) may_change: bool,
}

/// What a cycle found of one queue.
#[derive(Clone, Debug, Default)]
pub(super) struct Seen {
    pub(super) survey: Survey,
    /// The physical names of its main part.
    pub(super) names: String,
    pub(super) has_main: bool,
    pub(super) has_own_part: bool,
    /// Whether a queue of its name is there with the other choice of `ordered`.
    pub(super) has_twin: bool,
    /// Counted only once its grace period is over.
    pub(super) load: Option<Load>,
}

/// Whether a queue still has work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Load {
    Empty {
        staleness: Duration,
    },
    /// Or may have: the text says why it stays.
    Busy(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Create,
    Delete,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Step {
    /// Stored before the broker is touched. With none, the old record stays.
    pub(super) before: Option<Record>,
    pub(super) action: Option<Action>,
    /// Stored once the action has worked.
    pub(super) after: Option<Record>,
    /// True once `before` is stored.
    pub(super) events: Vec<Event>,
    /// True once `after` is stored.
    pub(super) outcome: Vec<Event>,
}

impl Load {
    pub(super) fn of(counts: &Counts, backlogs: &[Backlog]) -> Self {
        let stored = |figure: fn(&Backlog) -> u64| backlogs.iter().map(figure).max().unwrap_or_default();
        let held = [
            (counts.ready, "ready"),
            (counts.in_flight.unwrap_or_default(), "in flight"),
            (counts.delayed + counts.isolated + stored(|rows| rows.waiting), "delayed"),
            (stored(|rows| rows.behind), "behind their key"),
            (counts.review + stored(|rows| rows.review), "in review"),
            (stored(|rows| rows.outbox), "in the outbox"),
        ];
        let held: Vec<_> =
            held.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("{n} {what}")).collect();
        if !held.is_empty() {
            Self::Busy(format!("it holds {}", held.join(", ")))
        } else if counts.partial {
            Self::Busy("the broker does not show unacknowledged messages; RabbitMQ needs `management`".into())
        } else {
            Self::Empty { staleness: counts.staleness }
        }
    }
}

impl Terms {
    fn has_passed(&self, since: Timestamp, wait: Duration) -> bool {
        Duration::try_from(self.now.duration_since(since)).is_ok_and(|passed| passed >= wait)
    }

    pub(super) fn needs_count(&self, record: &Record) -> bool {
        matches!(record.phase, Phase::Marked { since, .. } if self.has_passed(since, self.grace))
    }
}

/// `record` is the [current](Record::current) one, and `known` says whether the catalogue holds it.
pub(super) fn decide(
    name: &str,
    wanted: Option<&Wanted>,
    mut record: Record,
    known: bool,
    seen: &Seen,
    terms: &Terms,
) -> Step {
    let mut step = Step::default();
    let event = |change, detail: &str| Event::new(change, name, detail);
    let is_back = record.phase == Phase::Removed && !record.foreign && seen.has_own_part;
    match record.phase {
        Phase::Removed if !is_back => return step,
        Phase::Deleting { since } if !terms.has_passed(since, 2 * DELETE_TIMEOUT) => {
            step.events.push(event(Change::Waiting, "another reconciler is deleting it"));
            return step;
        }
        Phase::Pending if !known && seen.has_twin => {
            let why =
                "it exists with the other choice of `ordered`; declare it as it is, or under a new name";
            step.events.push(event(Change::Failed, why));
            return step;
        }
        _ => {}
    }
    if !known || is_back {
        // onceq makes the main part last, and with the right settings.
        record.foreign = record.existing.is_none() && seen.has_main && seen.survey != Survey::default();
    }
    let routes = wanted.map_or_else(|| record.kinds.clone(), |wanted| wanted.routes(&record.kinds));
    let stays = match wanted {
        Some(wanted) => wanted.stays() || !routes.is_empty(),
        None => record.phase == Phase::Active,
    };
    step.events.extend(drift(wanted, &record, stays, seen).map(|detail| event(Change::Drift, &detail)));
    step.events.extend(record.kinds.difference(&routes).map(|kind| event(Change::Unrouted, kind)));
    record.kinds.retain(|kind| routes.contains(kind));

    if stays {
        keep(&mut step, name, &record, routes, seen, terms);
    } else if record.phase == Phase::Pending && !seen.has_own_part {
        record.phase = Phase::Removed;
    } else {
        record.phase = retire(&mut step, name, &record, seen, terms);
    }
    // A removal that is called off must be out of every other reconciler's reach before a route opens.
    if stays && !matches!(record.phase, Phase::Pending | Phase::Active) {
        step.events.push(event(Change::Unmarked, "it is declared again"));
        record.phase = Phase::Active;
    }
    step.before = Some(record);
    step
}

fn drift(wanted: Option<&Wanted>, record: &Record, stays: bool, seen: &Seen) -> impl Iterator<Item = String> {
    let differs = match wanted {
        None if stays => Some("it has no valid entry, and stays until one says `remove`"),
        Some(wanted) if stays && !record.is_like(wanted) => Some(
            "it was made with another `ordered`, `existing` or `group`; remove it, then declare it again",
        ),
        _ => None,
    };
    differs.map(String::from).into_iter().chain(seen.survey.drift.clone())
}

/// Makes what is missing, and only then opens the routes.
fn keep(step: &mut Step, name: &str, record: &Record, routes: BTreeSet<String>, seen: &Seen, terms: &Terms) {
    let missing = seen.survey.missing.join(", ");
    let cannot_make = match &record.existing {
        Some(_) if !seen.has_main => Some("onceq never makes an attached queue"),
        _ if !terms.may_change && !missing.is_empty() => Some("this connection only verifies"),
        _ => None,
    };
    if let Some(why) = cannot_make {
        step.events.push(Event::new(Change::Failed, name, format_args!("missing {missing}; {why}")));
        if !seen.has_main {
            return;
        }
    } else if !missing.is_empty() {
        step.action = Some(Action::Create);
        step.outcome.push(match record.phase {
            Phase::Pending if !seen.has_main => Event::new(Change::Created, name, &seen.names),
            Phase::Pending => Event::new(Change::Created, name, missing),
            _ => Event::new(Change::Restored, name, missing),
        });
    }
    step.outcome.extend(routes.difference(&record.kinds).map(|kind| Event::new(Change::Routed, name, kind)));
    step.after = Some(Record { kinds: routes, ..record.in_phase(Phase::Active) });
}

/// Takes a removal one stage further, and returns its phase.
fn retire(step: &mut Step, name: &str, record: &Record, seen: &Seen, terms: &Terms) -> Phase {
    let Phase::Marked { since, empty } = record.phase else {
        let grace = humantime::format_duration(terms.grace);
        step.events.push(Event::new(Change::Marked, name, format_args!("it goes after {grace}, once empty")));
        return Phase::Marked { since: terms.now, empty: None };
    };
    let (why, empty) = match (&seen.load, empty) {
        (None, _) => ("its grace period is not over", None),
        (Some(Load::Busy(why)), _) => {
            // What waits in the store or the outbox needs the queue to come out of.
            if terms.may_change && !seen.survey.missing.is_empty() && record.existing.is_none() {
                step.action = Some(Action::Create);
                step.outcome.push(Event::new(Change::Restored, name, seen.survey.missing.join(", ")));
            }
            (why.as_str(), None)
        }
        (Some(Load::Empty { staleness }), Some(first))
            if terms.has_passed(first, RECOUNT.max(*staleness)) =>
        {
            if record.foreign {
                let left = format_args!("{} stays on the broker, because onceq did not make it", seen.names);
                step.events.push(Event::new(Change::Removed, name, left));
                return Phase::Removed;
            } else if terms.may_change {
                let what = if record.existing.is_some() { "the attached queue stays" } else { &seen.names };
                step.action = Some(Action::Delete);
                step.after = Some(record.in_phase(Phase::Removed));
                step.outcome.push(Event::new(Change::Removed, name, what));
                return Phase::Deleting { since: terms.now };
            }
            ("it is empty, but this connection only verifies", Some(first))
        }
        (Some(Load::Empty { .. }), first) => {
            ("it is empty, and will be counted again", first.or(Some(terms.now)))
        }
    };
    step.events.push(Event::new(Change::Waiting, name, why));
    Phase::Marked { since, empty }
}

#[cfg(test)]
mod tests;
