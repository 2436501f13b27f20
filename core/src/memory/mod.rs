//! A broker and a store that live in the process and follow tokio's clock, for tests and simulations.

mod broker;
mod catalog;
mod queue;
mod store;
mod tables;

use jiff::Timestamp;
use tokio::time::Instant;

pub use broker::MemoryBroker;
pub(crate) use catalog::MemoryCatalog;
pub use store::{MemoryConnection, MemoryStore};

/// Wall time that runs with tokio's clock, so that it is virtual when that is paused.
#[derive(Clone, Copy, Debug)]
struct Clock(Timestamp, Instant);

impl Default for Clock {
    fn default() -> Self {
        Self(Timestamp::now(), Instant::now())
    }
}

impl Clock {
    fn at(self, instant: Instant) -> Timestamp {
        self.0 + instant.saturating_duration_since(self.1)
    }
}
