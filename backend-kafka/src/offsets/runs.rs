//! The state of every offset of a partition, kept as runs of equal states.

use std::collections::BTreeMap;
use std::ops::Range;

/// What is known of one offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum State {
    /// Acknowledged, or without a record.
    Finished,
    /// Unfinished, and handed out this many times at most.
    Delivered(u32),
}

impl State {
    pub(super) const FRESH: Self = Self::Delivered(0);

    pub(super) fn count(self) -> u32 {
        match self {
            Self::Finished => 0,
            Self::Delivered(count) => count,
        }
    }

    pub(super) fn adding(self, deliveries: i32) -> Self {
        match self {
            Self::Finished => self,
            Self::Delivered(count) => Self::Delivered(count.saturating_add_signed(deliveries)),
        }
    }
}

/// Each key starts a run that differs from the one before it. Everything before the first is finished,
/// and the last is fresh and endless.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Runs(BTreeMap<i64, State>);

impl Runs {
    pub(super) fn starting_at(base: i64) -> Self {
        Self(BTreeMap::from([(base, State::FRESH)]))
    }

    /// The lowest unfinished offset.
    pub(crate) fn base(&self) -> i64 {
        self.0.keys().next().copied().unwrap_or_default()
    }

    /// From here on, everything is fresh.
    pub(super) fn end(&self) -> i64 {
        self.0.keys().next_back().copied().unwrap_or_default()
    }

    pub(super) fn at(&self, offset: i64) -> State {
        self.0.range(..=offset).next_back().map_or(State::Finished, |(_, state)| *state)
    }

    pub(super) fn set(&mut self, offsets: Range<i64>, state: State) {
        if offsets.is_empty() {
            return;
        }
        let (before, after) = (self.at(offsets.start - 1), self.at(offsets.end));
        self.0.extract_if(offsets.start..=offsets.end, |_, _| true).for_each(drop);
        if before != state {
            self.0.insert(offsets.start, state);
        }
        if after != state {
            self.0.insert(offsets.end, after);
        }
    }

    /// The runs from the base to the end.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Range<i64>, State)> {
        self.0.iter().zip(self.0.keys().skip(1)).map(|((&start, &state), &end)| (start..end, state))
    }

    pub(crate) fn unfinished_below(&self, limit: i64) -> u64 {
        let unfinished = self.iter().filter(|(_, state)| *state != State::Finished).map(|(run, _)| run);
        let lengths = unfinished.chain(Some(self.end()..limit)).map(|run| run.end.min(limit) - run.start);
        lengths.map(|length| length.max(0) as u64).sum()
    }
}
