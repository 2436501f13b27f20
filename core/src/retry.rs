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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn listed_waits_are_kept_and_the_last_repeats() {
        let waits = |retry: Retry| [1, 2, 3, 4].map(|failed| retry.wait(failed, "id").map(|w| w.as_secs()));
        let listed = Retry::delays([SECOND, 30 * SECOND]);
        assert_eq!(waits(listed.clone()), [Some(1), Some(30), None, None]);
        assert_eq!(waits(listed.max_attempts(4)), [Some(1), Some(30), Some(30), None]);
        assert_eq!(waits(Retry::delays([])), [None; 4]);
    }

    #[test]
    fn doubling_waits_add_at_most_a_quarter() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [first, longest] = [10_000, 1_000_000].map(|most| Duration::from_millis(rng.u64(..most)));
            let failed = rng.u32(1..30);
            let plain = (first * (1 << (failed - 1))).min(longest);
            let wait = Retry::exponential(first, longest).max_attempts(30).wait(failed, "id").unwrap();
            assert!(plain <= wait && wait <= plain + plain / 4, "{plain:?} became {wait:?}");
        }
        let spread: BTreeSet<_> = (0..100).map(|id| Retry::default().wait(1, &id.to_string())).collect();
        assert!(spread.len() > 80);
    }

    #[test]
    fn no_wait_overflows() {
        for retry in [Retry::exponential(Duration::MAX, Duration::MAX), Retry::delays([Duration::MAX])] {
            assert_eq!(retry.max_attempts(u32::MAX).wait(u32::MAX - 1, "id"), Some(FOREVER));
        }
        assert_eq!(outage_pause(u32::MAX), 2 * SECOND);
    }
}
