//! Keeps tokio's clock paused during a run, except while real I/O is under way.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::{Instant, advance, sleep_until};

#[derive(Clone, Debug, Default)]
pub(super) struct Clock(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    runs: usize,
    holds: usize,
    expects_io: bool,
}

/// Undoes a change when it is dropped.
#[derive(Debug)]
pub(super) struct Guard(Clock, fn(&mut State));

impl Clock {
    pub(super) fn expect_io(&self) {
        self.change(|state| state.expects_io = true);
    }

    pub(super) fn pause(&self) -> Guard {
        self.change(|state| state.runs += 1);
        Guard(self.clone(), |state| state.runs -= 1)
    }

    /// Holds the clock to its real speed, if real I/O is expected.
    pub(super) fn hold(&self) -> Guard {
        self.change(|state| state.holds += 1);
        Guard(self.clone(), |state| state.holds -= 1)
    }

    /// Goes there in one step: a sleep would stop at each tick of every background poll on the way.
    pub(super) async fn skip_to(&self, time: Instant) {
        if self.0.lock().is_paused() {
            advance(time.saturating_duration_since(Instant::now())).await;
        }
        sleep_until(time).await;
    }

    fn change(&self, change: fn(&mut State)) {
        let mut state = self.0.lock();
        let was_paused = state.is_paused();
        change(&mut state);
        match (was_paused, state.is_paused()) {
            (false, true) => tokio::time::pause(),
            (true, false) => tokio::time::resume(),
            _ => {}
        }
    }
}

impl State {
    fn is_paused(&self) -> bool {
        self.runs > 0 && !(self.expects_io && self.holds > 0)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.change(self.1);
    }
}
