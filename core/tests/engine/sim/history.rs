//! What happened, as the handlers and the wrappers saw it. The engine's own counts have no part in it.

use std::fmt;
use std::time::Duration;

use onceq_core::Reason;
use onceq_core::backend::Part;
use onceq_core::store::{Action, State};

use super::plan::Fault;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Event {
    pub(super) time: Duration,
    /// The process. Each restart has a new number.
    pub(super) node: usize,
    pub(super) message: Option<usize>,
    pub(super) what: What,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum What {
    /// The producer first tried to publish it.
    Submitted,
    /// The broker stored a copy.
    Arrived(Part),
    /// The broker stored a copy of its follow-up.
    Echoed,
    /// `unsettled` is what the subscription then has out.
    Delivered {
        part: Part,
        count: u32,
        unsettled: usize,
    },
    Acked,
    /// A start went on its record, which can convict it.
    Charged,
    /// A call of a handler began. The members of a batch share `call`.
    Started(Start),
    /// The handler failed in this attempt, in a way that may earn another.
    Stumbled {
        attempt: u32,
    },
    /// The handler killed its process.
    Killed,
    Ended {
        call: usize,
    },
    /// Its effect happened; if that is transactional, it committed.
    Applied,
    /// Its row was written, or deleted.
    Row(Option<State>),
    Reviewed {
        reason: Reason,
        attempts: u32,
    },
    Decided {
        action: Action,
        skipped_gap: bool,
    },
    Fault(Fault),
    /// The freeze that has just begun ends at this time.
    FrozenUntil(Duration),
    /// Something that must always succeed did not.
    Broke(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Start {
    pub(super) call: usize,
    pub(super) consumer: usize,
    pub(super) attempt: u32,
    /// The counts that came with this copy make it a suspect.
    pub(super) suspect: bool,
    pub(super) in_flight: usize,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.message.map(|message| format!("m{message}")).unwrap_or_default();
        write!(f, "{:9.3}s  node {:<3} {message:<4} {:?}", self.time.as_secs_f64(), self.node, self.what)
    }
}
