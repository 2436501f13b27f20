//! The contract, as checks on a history. Each event is judged by the events before it.

mod effects;
mod limits;
mod order;

use super::history::{Event, What};
use super::plan::{Fault, Plan, Spec};

/// The promise that a history breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Promise {
    NothingLost,
    NoEffectTwice,
    DiscardIsFinal,
    KeyOrder,
    OutboxOrder,
    AttemptLimit,
    NothingEarly,
    DeliveryLimit,
    SuspectsAlone,
    FairVerdict,
    Bounds,
    Finishes,
}

#[derive(Debug)]
pub(super) struct Violation {
    pub(super) promise: Promise,
    pub(super) message: Option<usize>,
    pub(super) why: String,
}

type Check = Result<(), (Promise, String)>;

fn ensure(holds: bool, promise: Promise, why: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err((promise, why())) }
}

/// One message, at one point in the history.
#[derive(Clone, Copy)]
struct Moment<'a> {
    plan: &'a Plan,
    past: &'a [Event],
    message: usize,
    spec: &'a Spec,
}

pub(super) fn check(plan: &Plan, history: &[Event]) -> Result<(), Violation> {
    let moment = |message: usize, past| Moment { plan, past, message, spec: &plan.messages[message] };
    for (at, event) in history.iter().enumerate() {
        let checked = match (event.message, &event.what) {
            (_, What::Broke(why)) => Err((Promise::Finishes, why.clone())),
            (Some(message), _) => {
                let moment = moment(message, &history[..at]);
                [effects::check, order::check, limits::check]
                    .iter()
                    .try_for_each(|check| check(moment, event))
            }
            (None, _) => Ok(()),
        };
        checked.map_err(|(promise, why)| Violation {
            promise,
            message: event.message,
            why: format!("{why}, at\n{event}"),
        })?;
    }
    for message in 0..plan.messages.len() {
        let end = moment(message, history);
        let checked = effects::at_end(end).and_then(|()| limits::at_end(end));
        checked.map_err(|(promise, why)| Violation { promise, message: Some(message), why })?;
    }
    Ok(())
}

impl<'a> Moment<'a> {
    fn of(self, message: usize) -> Self {
        Self { message, spec: &self.plan.messages[message], ..self }
    }

    /// The messages that are `alike`, this one included if it is.
    fn all(self, alike: impl Fn(&Spec) -> bool) -> impl Iterator<Item = Self> {
        (0..self.plan.messages.len())
            .map(move |message| self.of(message))
            .filter(move |other| alike(other.spec))
    }

    fn same_effect(self) -> impl Iterator<Item = Self> {
        self.all(|other| other.effect == self.spec.effect)
    }

    fn events(self) -> impl Iterator<Item = &'a Event> {
        self.past.iter().filter(move |event| event.message == Some(self.message))
    }

    fn count(self, is: impl Fn(&What) -> bool) -> usize {
        self.events().filter(|event| is(&event.what)).count()
    }

    fn has(self, what: What) -> bool {
        self.events().any(|event| event.what == what)
    }

    /// Where in the history this first happened to it.
    fn first(self, what: What) -> Option<usize> {
        self.past.iter().position(|event| event.message == Some(self.message) && event.what == what)
    }

    fn effect_happened(self) -> bool {
        self.same_effect().any(|other| other.has(What::Applied))
    }

    fn decisions(self) -> usize {
        self.count(|what| matches!(what, What::Decided { .. }))
    }

    fn is_discarded(self) -> bool {
        self.has(What::Row(Some(onceq_core::store::State::Discarded)))
    }

    fn any_fault(self, is: impl Fn(Fault) -> bool) -> bool {
        self.past.iter().any(|event| matches!(event.what, What::Fault(fault) if is(fault)))
    }

    /// Whether `event` is the last instant at which the engine could have held the effect back.
    fn lets_go(self, event: &Event) -> bool {
        match event.what {
            What::Applied => self.spec.kind.is_transactional(),
            What::Started(_) => self.spec.kind.is_external(),
            _ => false,
        }
    }
}
