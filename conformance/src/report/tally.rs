//! The words for verdicts and promises, and the sum of many verdicts.

use std::fmt;

use crate::{Cell, Promise, Verdict};

/// Each promise, its name in reports and in `--needs`, and its meaning.
pub(crate) const PROMISES: [(Promise, &str, &str); 9] = [
    (Promise::NoLoss, "no-loss", "Nothing confirmed is lost"),
    (Promise::Once, "once", "No effect happens twice"),
    (Promise::Order, "order", "A key's messages apply in order"),
    (Promise::Redelivery, "redelivery", "An unsettled message comes back, flagged"),
    (Promise::Counting, "counting", "Deliveries are counted, and a message that kills its worker is stopped"),
    (Promise::Delay, "delay", "A wait is kept, and survives a crash"),
    (Promise::Size, "size", "Large messages pass, or are refused before sending"),
    (Promise::Review, "review", "What cannot be handled stops for a person"),
    (Promise::Recovery, "recovery", "Work resumes after an outage"),
];

/// Each verdict and its meaning.
pub(super) const LEGEND: [(Verdict, &str); 5] = [
    (Verdict::Native, "passed, by the broker's own mechanism"),
    (Verdict::Emulated, "passed, by what onceq adds"),
    (Verdict::Unsupported, "unsupported: the broker cannot do it, or the scenario is not about it"),
    (Verdict::Failed, "the promise was broken"),
    (Verdict::NotRun, "not tried, so it shows nothing"),
];

impl Verdict {
    /// Its name in a matrix. A failure stands out without colour.
    pub fn label(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Emulated => "emulated",
            Self::Unsupported => "n/a",
            Self::Failed => "FAILED",
            Self::NotRun => "not run",
        }
    }
}

/// How to read [`Tally::verdict`] and [`Tally::score`].
pub(super) const HOW_PROMISES_ARE_SUMMED: &str = "The numbers are the scenarios that passed, of those that \
    concern the broker. A promise is native if the bare broker has the mechanism; onceq may still carry it \
    through retries and crashes.";

/// Some cells of the matrix.
pub(crate) struct Tally<'a>(pub(super) Vec<&'a Cell>);

impl Tally<'_> {
    pub(crate) fn names(&self, verdict: Verdict) -> Vec<&str> {
        self.0.iter().filter(|cell| cell.verdict == verdict).map(|cell| cell.scenario.as_str()).collect()
    }

    pub(crate) fn count(&self, verdict: Verdict) -> usize {
        self.names(verdict).len()
    }

    pub(crate) fn passed(&self) -> usize {
        self.count(Verdict::Native) + self.count(Verdict::Emulated)
    }

    /// One failure outweighs every pass. Whose mechanism it is shows in the scenarios about the bare
    /// broker, since nearly every promise has others that only onceq can pass.
    pub(crate) fn verdict(&self) -> Verdict {
        use Verdict::*;
        let bare =
            Tally(self.0.iter().copied().filter(|cell| cell.scenario.starts_with("broker/")).collect());
        let telling = if bare.passed() > 0 && self.count(Failed) == 0 { &bare } else { self };
        let mut weightiest = [Failed, Emulated, Native, NotRun, Unsupported].into_iter();
        weightiest.find(|&verdict| telling.count(verdict) > 0).unwrap_or(NotRun)
    }

    /// `7/9`: those that passed, of those that concern the broker.
    pub(super) fn score(&self) -> Option<String> {
        let tried = self.passed() + self.count(Verdict::Failed);
        (tried > 0).then(|| format!("{}/{}", self.passed(), tried + self.count(Verdict::NotRun)))
    }
}

impl fmt::Display for Tally<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed", self.passed(), self.count(Verdict::Failed))?;
        for verdict in [Verdict::Unsupported, Verdict::NotRun] {
            match self.count(verdict) {
                0 => {}
                count => write!(f, ", {count} {}", verdict.label())?,
            }
        }
        Ok(())
    }
}
