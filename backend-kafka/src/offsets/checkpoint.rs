//! The runs as a committed offset and its metadata: `onceq1:<topic id>:<offset>:<runs>`. Consumer groups
//! keep these, so a change needs a new version. `docs/kafka.md` describes the bits.

use std::ops::Range;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use super::runs::{Runs, State};

const VERSION: &str = "onceq1";
/// In base64, after the longest head, this and two more runs stay under the broker's 4,096 bytes.
const MAX_BITS: usize = 23_600;
/// The other half is for the acknowledgements of what is already in flight.
const CROWDED_BYTES: usize = 2048;

/// What a consumer group stores for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub(crate) offset: i64,
    pub(crate) metadata: String,
}

impl Checkpoint {
    /// Also returns whether everything fitted. Runs that do not fit become one unfinished run with their
    /// highest count: a successor repeats some work, and loses none.
    pub(crate) fn encode(runs: &Runs, topic_id: &str) -> (Self, bool) {
        let (mut bits, mut guess) = (Bits::default(), Guess::new());
        let mut rest = runs.iter();
        let mut whole = true;
        while let Some((mut run, mut state)) = rest.next() {
            if bits.len > MAX_BITS {
                whole = run.end == runs.end();
                state =
                    rest.by_ref().map(|(_, state)| state).fold(state.max(State::Delivered(1)), State::max);
                run.end = runs.end();
            }
            bits.push(state == guess.next);
            if state != guess.next {
                bits.push_number(if state == State::Finished { 1 } else { u64::from(state.count()) + 2 });
            }
            bits.push_number(run.end.abs_diff(run.start));
            guess.follow(state);
        }
        let (offset, map) = (runs.base(), BASE64_URL_SAFE_NO_PAD.encode(bits.bytes));
        (Self { offset, metadata: format!("{VERSION}:{topic_id}:{offset}:{map}") }, whole)
    }

    /// Whether the consumer should stop making the map longer.
    pub(crate) fn is_crowded(&self) -> bool {
        self.metadata.len() > CROWDED_BYTES
    }

    /// The topic's id and the runs, unless someone else wrote the metadata or moved the offset.
    fn decode(&self) -> Option<(&str, Runs)> {
        let [VERSION, topic_id, offset, map] = self.metadata.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let mut start = offset.parse().ok().filter(|offset| *offset == self.offset)?;
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(map).ok()?;
        let mut bits = bytes.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1 == 1));
        let (mut runs, mut guess) = (Runs::starting_at(start), Guess::new());
        // Every run holds a one, and the padding holds none.
        while bits.clone().any(|bit| bit) {
            let state = if bits.next()? {
                guess.next
            } else {
                match read_number(&mut bits)? {
                    1 => State::Finished,
                    code => State::Delivered((code - 2).try_into().ok()?),
                }
            };
            let end = start.checked_add_unsigned(read_number(&mut bits)?)?;
            runs.set(start..end, state);
            guess.follow(state);
            start = end;
        }
        Some((topic_id, runs))
    }
}

/// Where a partition's consumer goes on.
#[derive(Debug)]
pub(crate) struct Resumed {
    pub(crate) runs: Runs,
    /// Unfinished offsets that the broker has deleted.
    pub(crate) lost: u64,
    /// The checkpoint belongs to another log by this name, so this one is read from its start.
    pub(crate) restarted: bool,
}

/// Fits a checkpoint to the offsets that the log holds now. Read `log` after `checkpoint`.
pub(crate) fn resume(checkpoint: Option<&Checkpoint>, topic_id: &str, log: Option<&Range<i64>>) -> Resumed {
    let saved = checkpoint.and_then(|checkpoint| match checkpoint.decode() {
        Some((id, runs)) => (id == topic_id).then_some(runs),
        None => Some(Runs::starting_at(checkpoint.offset)),
    });
    let Some(mut runs) = saved.filter(|runs| log.is_none_or(|log| runs.base() <= log.end)) else {
        let runs = Runs::starting_at(log.map_or(0, |log| log.start));
        return Resumed { runs, lost: 0, restarted: checkpoint.is_some() };
    };
    let mut lost = 0;
    if let Some(log) = log {
        lost = runs.unfinished_below(log.start);
        runs.set(runs.base()..log.start, State::Finished);
        // What was reserved before it existed cannot have been delivered.
        runs.set(log.end..runs.end(), State::FRESH);
    }
    Resumed { runs, lost, restarted: false }
}

/// Finished and unfinished runs mostly alternate, with one count, so a right guess costs one bit.
struct Guess {
    next: State,
    unfinished: State,
}

impl Guess {
    fn new() -> Self {
        Self { next: State::Delivered(1), unfinished: State::Delivered(1) }
    }

    fn follow(&mut self, state: State) {
        *self = match state {
            State::Finished => Self { next: self.unfinished, ..*self },
            unfinished => Self { next: State::Finished, unfinished },
        };
    }
}

#[derive(Default)]
struct Bits {
    bytes: Vec<u8>,
    len: usize,
}

impl Bits {
    fn push(&mut self, bit: bool) {
        self.bytes.resize(self.len / 8 + 1, 0);
        self.bytes[self.len / 8] |= u8::from(bit) << (7 - self.len % 8);
        self.len += 1;
    }

    /// Elias gamma: a zero for each binary digit after the first, then the digits.
    fn push_number(&mut self, number: u64) {
        (0..number.ilog2()).for_each(|_| self.push(false));
        (0..=number.ilog2()).rev().for_each(|digit| self.push(number >> digit & 1 == 1));
    }
}

fn read_number(bits: &mut impl Iterator<Item = bool>) -> Option<u64> {
    let digits = bits.position(|bit| bit).filter(|digits| *digits < 64)?;
    (0..digits).try_fold(1, |number, _| Some(number << 1 | u64::from(bits.next()?)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::State::{Delivered, Finished};
    use super::*;

    const ID: &str = "q1Sh-9_ISia_zwGINzRvyQ";

    fn runs(base: i64, lengths: impl IntoIterator<Item = (i64, State)>) -> Runs {
        let (mut runs, mut start) = (Runs::starting_at(base), base);
        for (length, state) in lengths {
            runs.set(start..start + length, state);
            start += length;
        }
        runs
    }

    fn run() -> impl Strategy<Value = (i64, State)> {
        let count = prop_oneof![0..4u32, Just(u32::MAX)];
        (prop_oneof![1..4i64, 1..1i64 << 50], prop_oneof![Just(Finished), count.prop_map(Delivered)])
    }

    #[test]
    fn the_format_is_pinned() {
        let runs = runs(417, [(1, Delivered(1)), (5, Finished), (2, Delivered(3))]);
        // 1 1, 1 00101, 0 00101 010, and seven bits of padding.
        let pinned = Checkpoint { offset: 417, metadata: format!("onceq1:{ID}:417:5RUA") };
        assert_eq!(Checkpoint::encode(&runs, ID), (pinned.clone(), true));
        assert_eq!(pinned.decode(), Some((ID, runs)));
    }

    #[test]
    fn eleven_thousand_offsets_fit_in_the_worst_order() {
        let runs = runs(0, [(1, Delivered(1)), (1, Finished)].into_iter().cycle().take(11_000));
        let (checkpoint, whole) = Checkpoint::encode(&runs, ID);
        assert!(whole && checkpoint.is_crowded());
    }

    #[test]
    fn a_checkpoint_is_fitted_to_the_log() {
        let saved = runs(10, [(2, Delivered(1)), (3, Finished), (20, Delivered(2))]);
        let (checkpoint, _) = Checkpoint::encode(&saved, ID);
        let fit = |checkpoint, id, log| {
            let resumed = resume(checkpoint, id, Some(&log));
            (resumed.runs, resumed.lost, resumed.restarted)
        };
        assert_eq!(fit(Some(&checkpoint), ID, 0..99), (saved, 0, false));
        assert_eq!(fit(Some(&checkpoint), ID, 16..20), (runs(16, [(4, Delivered(2))]), 3, false));
        assert_eq!(fit(Some(&checkpoint), "another", 0..99), (runs(0, []), 0, true));
        assert_eq!(fit(Some(&checkpoint), ID, 2..9), (runs(2, []), 0, true));
        assert_eq!(fit(None, ID, 5..9), (runs(5, []), 0, false));
        let moved = Checkpoint { offset: 12, ..checkpoint.clone() };
        assert_eq!(fit(Some(&moved), ID, 0..99), (runs(12, []), 0, false));
    }

    proptest! {
        #![proptest_config(crate::offsets::seeded())]

        #[test]
        fn runs_survive_encoding(base in 0..1i64 << 62, lengths in prop::collection::vec(run(), 0..100)) {
            let runs = runs(base, lengths);
            let (checkpoint, whole) = Checkpoint::encode(&runs, ID);
            prop_assert!(whole && checkpoint.metadata.is_ascii());
            prop_assert_eq!(checkpoint.decode(), Some((ID, runs)));
        }

        #[test]
        fn too_many_runs_fit_and_lose_nothing(lengths in prop::collection::vec(run(), 300..700)) {
            let runs = runs(1 << 62, lengths);
            let (checkpoint, whole) = Checkpoint::encode(&runs, ID);
            prop_assert!(checkpoint.metadata.len() < 4096);
            let (_, decoded) = checkpoint.decode().unwrap();
            prop_assert!(!whole || decoded == runs);
            for (run, state) in runs.iter() {
                prop_assert!(decoded.at(run.start) >= state && decoded.at(run.end - 1) >= state);
            }
        }

        #[test]
        fn no_metadata_panics(
            bytes in prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 0..60),
            text in ".*",
        ) {
            let ours = format!("onceq1:{ID}:5:{}", BASE64_URL_SAFE_NO_PAD.encode(bytes));
            for metadata in [ours, text] {
                let resumed = resume(Some(&Checkpoint { offset: 5, metadata }), ID, Some(&(0..50)));
                prop_assert!(resumed.runs.end() <= 50);
            }
        }
    }
}
