//! How often a temporary failure is tried again, and after how long.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

/// Longer waits and deadlines are cut to this, so that no clock overflows.
pub(crate) const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// The policy for failures that a handler names temporary.
///
/// The default is ten attempts, with waits that double from one second up to five minutes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Retry {
    pub(crate) max_attempts: u32,
    waits: Waits,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Waits {
    Listed(Vec<Duration>),
    Doubling { first: Duration, longest: Duration },
}

impl Default for Retry {
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1), Duration::from_secs(300))
    }
}

impl Retry {
    /// One more attempt after each of these waits. With a higher `max_attempts`, the last wait repeats.
    pub fn delays(waits: impl IntoIterator<Item = Duration>) -> Self {
        let waits: Vec<_> = waits.into_iter().collect();
        Self { max_attempts: waits.len() as u32 + 1, waits: Waits::Listed(waits) }
    }

    /// Ten attempts, with waits that double from `first` up to `longest`. Jitter adds up to a quarter.
    pub fn exponential(first: Duration, longest: Duration) -> Self {
        Self { max_attempts: 10, waits: Waits::Doubling { first, longest } }
    }

    /// Sets the number of attempts, the first included.
    #[must_use]
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// The wait after this many failed attempts, or `None` if there is no further one.
    pub(crate) fn wait(&self, failed: u32, id: &str) -> Option<Duration> {
        let step = failed.saturating_sub(1);
        let wait = match &self.waits {
            Waits::Listed(waits) => waits.get(step as usize).or(waits.last()).copied().unwrap_or_default(),
            Waits::Doubling { first, longest } => {
                // Hashing spreads messages as well as chance does, and a simulation can repeat it.
                let mut hasher = DefaultHasher::new();
                (id, failed).hash(&mut hasher);
                let wait = doubled(*first, step, *longest);
                wait + wait / 4096 * (hasher.finish() % 1024) as u32
            }
        };
        (failed < self.max_attempts).then_some(wait.min(FOREVER))
    }
}

/// The pause before trying a broker or store again, after this many failures in a row.
pub(crate) fn outage_pause(failures: u32) -> Duration {
    doubled(Duration::from_millis(50), failures, Duration::from_secs(2))
}

fn doubled(first: Duration, times: u32, longest: Duration) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times)).min(longest).min(FOREVER)
}
