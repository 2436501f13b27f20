//! Records each step that a worker reports, and decides its cue and whether it is held there.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Stage;
use crate::history::{Event, History, Step};
use crate::worker::Cue;

pub(crate) struct Script {
    began: Instant,
    history: Mutex<History>,
    rules: Mutex<Vec<Rule>>,
    traps: Mutex<Vec<Trap>>,
    pub(super) changed: Notify,
}

/// A step of one message, or of any, on one queue.
struct Place {
    queue: String,
    id: Option<String>,
    step: Step,
}

struct Rule {
    place: Place,
    /// The last one repeats.
    cues: VecDeque<Cue>,
}

struct Trap {
    place: Place,
    once: bool,
    open: CancellationToken,
}

/// Holds workers at a step until it is opened or dropped.
#[must_use = "a gate that is dropped is open"]
pub(crate) struct Gate(DropGuard);

impl Gate {
    pub(crate) fn open(self) {
        drop(self.0);
    }
}

impl Default for Script {
    fn default() -> Self {
        let (history, rules, traps, changed) = Default::default();
        Self { began: Instant::now(), history, rules, traps, changed }
    }
}

impl Place {
    fn matches(&self, event: &Event) -> bool {
        self.step == event.step
            && self.queue == event.queue
            && self.id.as_ref().is_none_or(|id| *id == event.id)
    }
}

impl Script {
    pub(crate) fn read<T>(&self, read: impl FnOnce(&History) -> T) -> T {
        read(&self.history.lock())
    }

    pub(super) fn write(&self, write: impl FnOnce(&mut History)) {
        write(&mut self.history.lock());
        self.changed.notify_waiters();
    }

    pub(super) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub(super) fn record(&self, event: Event) {
        self.write(|history| history.push(Event { at: self.now(), ..event }));
    }

    /// Returns the cue for a worker's step, and the gate that it must wait at.
    pub(super) fn hear(&self, event: Event) -> (Cue, Option<CancellationToken>) {
        let (mut rules, mut traps) = (self.rules.lock(), self.traps.lock());
        let cues = rules.iter_mut().rfind(|rule| rule.place.matches(&event)).map(|rule| &mut rule.cues);
        let cue = cues.and_then(|cues| if cues.len() > 1 { cues.pop_front() } else { cues.front().copied() });
        let trap = traps.iter().position(|trap| trap.place.matches(&event) && !trap.open.is_cancelled());
        let gate = trap.map(|at| if traps[at].once { traps.remove(at).open } else { traps[at].open.clone() });
        self.record(event.clone());
        if gate.is_some() {
            self.record(Event { step: Step::Held, note: format!("at {:?}", event.step), ..event });
        }
        (cue.unwrap_or(Cue::Go), gate)
    }
}

impl Stage {
    /// What the handler does at each start of a message from now on. The last cue repeats.
    pub(crate) fn script(&self, id: &str, cues: impl IntoIterator<Item = Cue>) {
        self.add_rule(self.place(Some(id), Step::Started), cues);
    }

    /// What it does for messages that get no script of their own afterwards.
    pub(crate) fn script_all(&self, cue: Cue) {
        self.add_rule(self.place(None, Step::Started), [cue]);
    }

    /// The next `times` that a worker is `Sending` or `Acking` a message, that fails.
    pub(crate) fn refuse(&self, id: &str, step: Step, times: usize) {
        self.add_rule(self.place(Some(id), step), std::iter::repeat_n(Cue::Refuse, times).chain([Cue::Go]));
    }

    /// Holds the next worker that takes a message through `step`.
    pub(crate) fn hold(&self, id: &str, step: Step) -> Gate {
        self.add_trap(self.place(Some(id), step), true)
    }

    /// Holds a message at `step` each time.
    pub(crate) fn hold_each(&self, id: &str, step: Step) -> Gate {
        self.add_trap(self.place(Some(id), step), false)
    }

    /// Holds every message at `step`.
    pub(crate) fn hold_all(&self, step: Step) -> Gate {
        self.add_trap(self.place(None, step), false)
    }

    /// Adds a step that the scenario itself takes.
    pub(crate) fn mark(&self, id: &str, step: Step) {
        self.script.record(Event::new(self.queue.name(), id, step, ""));
    }

    /// Notes a fault. From then on a plain handler, which is promised only at least once, may repeat.
    pub(crate) fn fault(&self, what: &str) {
        self.script.record(Event::new("", "", Step::Fault, what));
        if self.database.is_none() {
            self.allow_repeats();
        }
    }

    pub(crate) fn allow_repeats(&self) {
        self.script.write(|history| history.may_repeat = true);
    }

    fn place(&self, id: Option<&str>, step: Step) -> Place {
        Place { queue: self.queue.name().into(), id: id.map(Into::into), step }
    }

    fn add_rule(&self, place: Place, cues: impl IntoIterator<Item = Cue>) {
        self.script.rules.lock().push(Rule { place, cues: cues.into_iter().collect() });
    }

    fn add_trap(&self, place: Place, once: bool) -> Gate {
        let open = CancellationToken::new();
        self.script.traps.lock().push(Trap { place, once, open: open.clone() });
        Gate(open.drop_guard())
    }
}
