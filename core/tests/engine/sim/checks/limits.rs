//! Attempts, waits, starts and windows keep their limits, and only the guilty go to review.

use std::collections::BTreeMap;

use onceq_core::Reason;
use onceq_core::backend::Part;
use onceq_core::store::State;

use super::{Check, Moment, Promise, ensure};
use crate::sim::history::{Event, Start, What};
use crate::sim::plan::{Fault, GAP_WAIT, Kind, LEASE, Script};

pub(super) fn check(now: Moment<'_>, event: &Event) -> Check {
    let window = now.plan.settings.window;
    match event.what {
        What::Started(start) => attempt(now, event, start).and_then(|()| company(now, event, start)),
        What::Reviewed { reason, attempts } => {
            ensure(is_fair(now, event, reason, attempts), Promise::FairVerdict, || {
                "nothing earned it that".into()
            })
        }
        What::Delivered { part: Part::Main, unsettled, .. } => {
            ensure(unsettled <= window, Promise::Bounds, || format!("the window is {window}"))
        }
        _ => Ok(()),
    }
}

fn attempt(now: Moment<'_>, event: &Event, Start { attempt, .. }: Start) -> Check {
    let settings = &now.plan.settings;
    ensure(attempt <= settings.max_attempts(), Promise::AttemptLimit, || "it had no attempt left".into())?;
    let (cause, wait) = match attempt {
        1 => (What::Submitted, now.spec.delay),
        _ => (What::Stumbled { attempt: attempt - 1 }, settings.retry_waits[attempt as usize - 2]),
    };
    let since =
        now.first(cause).ok_or((Promise::AttemptLimit, "an attempt was spent with no failure".into()))?;
    ensure(event.time >= now.past[since].time + wait, Promise::NothingEarly, || {
        format!("it had to wait {wait:?}")
    })?;

    let shares_a_call = now.spec.kind.is_batch() || (now.spec.kind == Kind::Tx && settings.group_commit);
    let repeats = now.count(|what| matches!(what, What::Started(start) if start.attempt == attempt));
    ensure(shares_a_call || !is_calm(now) || repeats <= reviews(now), Promise::AttemptLimit, || {
        "an attempt ran again though nothing had gone wrong".into()
    })
}

fn company(now: Moment<'_>, event: &Event, start: Start) -> Check {
    let settings = &now.plan.settings;
    let mut running = BTreeMap::new();
    for (at, earlier) in now.past.iter().enumerate().filter(|(_, earlier)| earlier.node == event.node) {
        match earlier.what {
            What::Started(other) => running.insert(other.call, (other, at)),
            What::Ended { call } => running.remove(&call),
            _ => None,
        };
    }
    for &(other, at) in running.values() {
        let then = Moment { past: &now.past[..at], ..now.of(now.past[at].message.unwrap()) };
        let suspect = is_suspect(now, event.node, start) || is_suspect(then, event.node, other);
        ensure(!suspect, Promise::SuspectsAlone, || format!("it ran beside m{}", then.message))?;
    }
    let others =
        running.values().filter(|(other, _)| other.consumer == start.consumer && other.call != start.call);
    ensure(others.count() < settings.concurrency, Promise::Bounds, || "too many handlers ran".into())?;
    // Rows from the store, or one suspect from the broker, come on top of the window.
    let most = settings.window + (settings.window / 4).max(settings.concurrency.min(settings.window)) + 1;
    ensure(start.in_flight <= most, Promise::Bounds, || format!("it may hold {most}"))
}

fn is_suspect(now: Moment<'_>, node: usize, start: Start) -> bool {
    // A row speaks for all copies, but a plain handler takes a fresh copy without asking for its row.
    let has_one_record = now.plan.settings.stored && reviews(now) == 0 && !now.spec.kind.is_plain();
    let charged_here = now.events().any(|event| event.what == What::Charged && event.node == node);
    start.suspect
        || (has_one_record && charged_here)
        || (is_only_killer(now) && kills(now) >= 2 && reviews(now) == 0)
}

fn is_fair(now: Moment<'_>, event: &Event, reason: Reason, attempts: u32) -> bool {
    let (script, settings) = (now.spec.script, &now.plan.settings);
    match reason {
        Reason::AttemptsExhausted => {
            attempts == settings.max_attempts() && now.has(What::Stumbled { attempt: attempts })
        }
        Reason::Failed => matches!(script, Script::Fails | Script::Spoils),
        Reason::Panicked => script == Script::Panics,
        Reason::Undecodable => script == Script::Garbled,
        Reason::DeadlineExceeded => script == Script::Hangs || now.any_fault(|fault| fault == Fault::Freeze),
        Reason::OutcomeUnknown if now.spec.kind == Kind::External => {
            !is_calm(now)
                || matches!(
                    script,
                    Script::Unsure | Script::Hangs | Script::Fails | Script::Spoils | Script::Panics
                )
        }
        Reason::OutcomeUnknown => script == Script::Unsure,
        Reason::DeliveryLimit => {
            let charges = now.count(|what| *what == What::Charged);
            charges + 2 >= settings.delivery_limit as usize && (kills(now) > 0 || met_an_accident(now))
        }
        Reason::SequenceGap => {
            let since = now.first(What::Row(Some(State::Gap)));
            since.is_some_and(|since| event.time >= now.past[since].time + GAP_WAIT)
        }
        Reason::StaleSequence => now.spec.number.is_some_and(|number| now.has_passed(number)),
        _ => false,
    }
}

/// Whether a start of its own was cut off in a way that nobody could tell from its fault. A neighbour
/// that kills the process is no such accident, nor is a call that merely fails.
fn met_an_accident(now: Moment<'_>) -> bool {
    let cuts_off = |charge: &Event, event: &Event| match event.what {
        _ if event.node != charge.node => false,
        // A shutdown cuts a start off when its grace ends, and a freeze when the lease that it used up does.
        What::Fault(Fault::Crash | Fault::Stop) => true,
        What::FrozenUntil(thaws) => thaws + LEASE >= charge.time,
        What::Fault(Fault::LostAck | Fault::BrokenLink) => {
            !now.plan.settings.stored && event.time >= charge.time
        }
        _ => false,
    };
    let outage = if now.plan.settings.stored { Fault::StoreOutage } else { Fault::BrokerOutage };
    let mut charges = now.events().filter(|event| event.what == What::Charged);
    now.any_fault(|fault| fault == outage)
        || charges.any(|charge| now.past.iter().any(|event| cuts_off(charge, event)))
}

pub(super) fn at_end(end: Moment<'_>) -> Check {
    let limit = end.plan.settings.delivery_limit as usize;
    let most = if end.plan.settings.stored {
        // Until a row speaks for them, copies have their two unproven starts each.
        limit * (1 + end.decisions()) + 2 * (end.count(|what| *what == What::Arrived(Part::Main)) - 1)
    } else {
        // The limit holds per copy, and each copy ends in review or, once mended, in its effect.
        limit * (reviews(end) + end.count(|what| *what == What::Applied))
    };
    ensure(kills(end) <= most, Promise::DeliveryLimit, || format!("it killed {} workers", kills(end)))?;
    if !is_only_killer(end) {
        return Ok(());
    }
    let until_review = end.events().take_while(|event| !matches!(event.what, What::Reviewed { .. }));
    let one_too_many = until_review.filter(|event| event.what == What::Killed).nth(limit);
    ensure(one_too_many.is_none(), Promise::DeliveryLimit, || format!("it alone killed over {limit} workers"))
}

fn kills(now: Moment<'_>) -> usize {
    now.count(|what| *what == What::Killed)
}

fn reviews(now: Moment<'_>) -> usize {
    now.count(|what| matches!(what, What::Reviewed { .. }))
}

fn is_calm(now: Moment<'_>) -> bool {
    !now.past.iter().any(|event| matches!(event.what, What::Fault(_) | What::Killed))
}

/// Nothing has gone wrong but for this message's own kills, so its limit is exact.
fn is_only_killer(now: Moment<'_>) -> bool {
    let by_another = |event: &Event| event.what == What::Killed && event.message != Some(now.message);
    !now.any_fault(|_| true) && !now.past.iter().any(by_another)
}
