//! What the present owner of a partition has read, handed out and finished.

use std::ops::Range;

use super::runs::{Runs, State};

/// Records must be offered in the order of the log. `runs` leaves out this owner's first delivery of
/// each offset, which `next` implies, so that handing out costs no update.
#[derive(Debug)]
pub(crate) struct Tracker {
    runs: Runs,
    next: i64,
}

impl Tracker {
    pub(crate) fn new(runs: Runs) -> Self {
        Self { next: runs.base(), runs }
    }

    /// The lowest offset that was neither handed out nor passed.
    pub(crate) fn next(&self) -> i64 {
        self.next
    }

    /// Whether handing out `next` would make the map longer.
    pub(crate) fn is_past_the_map(&self) -> bool {
        self.next >= self.runs.end()
    }

    /// Notes that the log has no record from `next` up to `offset`, as after compaction or a
    /// transaction's marker. Returns whether that is news.
    pub(crate) fn skip_to(&mut self, offset: i64) -> bool {
        let gap = self.next..offset;
        self.next = self.next.max(offset);
        self.finish(gap.clone());
        !gap.is_empty()
    }

    /// Passes a record if it was handed out or finished before.
    pub(crate) fn pass(&mut self, offset: i64) -> bool {
        let seen = offset < self.next || self.runs.at(offset) == State::Finished;
        if seen {
            self.next = self.next.max(offset + 1);
        }
        seen
    }

    /// Hands out `next`, or again an unfinished offset below it, and returns its delivery count.
    pub(crate) fn hand_out(&mut self, offset: i64) -> u32 {
        if offset < self.next {
            self.add(offset, 1);
        } else {
            self.next = offset + 1;
        }
        self.runs.at(offset).adding(1).count()
    }

    /// Undoes the latest `hand_out` that is not yet undone. `next` is what it was before that.
    pub(crate) fn take_back(&mut self, offset: i64, next: i64) {
        if offset < next {
            self.add(offset, -1);
        }
        self.next = next;
    }

    pub(crate) fn finish(&mut self, offsets: Range<i64>) {
        self.runs.set(offsets, State::Finished);
    }

    /// What a successor must assume if anything below `mark`, or below `next`, may get handed out.
    pub(crate) fn assuming(&self, mark: i64) -> Runs {
        let mark = mark.max(self.next);
        let mut runs = self.runs.clone();
        for (run, state) in self.runs.iter().chain([(self.runs.end()..mark, State::FRESH)]) {
            runs.set(run.start..run.end.min(mark), state.adding(1));
        }
        runs
    }

    fn add(&mut self, offset: i64, deliveries: i32) {
        self.runs.set(offset..offset + 1, self.runs.at(offset).adding(deliveries));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LOG: usize = 120;

    #[derive(Clone, Debug)]
    enum Step {
        Read,
        Ack(usize),
        Release(usize),
        StageAndTakeBack(usize),
        Takeover { reserved: i64 },
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            8 => Just(Step::Read),
            4 => any::<usize>().prop_map(Step::Ack),
            2 => any::<usize>().prop_map(Step::Release),
            1 => any::<usize>().prop_map(Step::StageAndTakeBack),
            1 => prop_oneof![Just(0), 1..9i64].prop_map(|reserved| Step::Takeover { reserved }),
        ]
    }

    proptest! {
        #![proptest_config(crate::offsets::seeded())]

        #[test]
        fn it_agrees_with_one_state_per_offset(
            has_record in prop::collection::vec(prop::bool::weighted(0.8), LOG),
            steps in prop::collection::vec(step(), 0..300),
        ) {
            let mut model = [State::FRESH; LOG + 10];
            let mut tracker = Tracker::new(Runs::starting_at(0));
            let (mut cursor, mut held) = (0, Vec::new());
            for step in steps {
                match step {
                    Step::Read => {
                        let Some(offset) = (cursor..LOG).find(|&offset| has_record[offset]) else { continue };
                        model[cursor..offset].fill(State::Finished);
                        cursor = offset + 1;
                        tracker.skip_to(offset as i64);
                        prop_assert_eq!(tracker.pass(offset as i64), model[offset] == State::Finished);
                        if model[offset] != State::Finished {
                            model[offset] = model[offset].adding(1);
                            prop_assert_eq!(tracker.hand_out(offset as i64), model[offset].count());
                            held.push(offset);
                        }
                    }
                    Step::Takeover { reserved } => {
                        let runs = tracker.assuming(tracker.next() + reserved);
                        model[cursor..][..reserved as usize].iter_mut().for_each(|s| *s = s.adding(1));
                        (cursor, held) = (runs.base() as usize, Vec::new());
                        tracker = Tracker::new(runs);
                    }
                    _ if held.is_empty() => {}
                    Step::Ack(pick) => {
                        let offset = held.swap_remove(pick % held.len());
                        model[offset] = State::Finished;
                        tracker.finish(offset as i64..offset as i64 + 1);
                    }
                    Step::Release(pick) => {
                        let offset = held[pick % held.len()];
                        model[offset] = model[offset].adding(1);
                        prop_assert_eq!(tracker.hand_out(offset as i64), model[offset].count());
                    }
                    Step::StageAndTakeBack(pick) => {
                        let (again, next) = (held[pick % held.len()] as i64, tracker.next());
                        tracker.hand_out(again);
                        tracker.hand_out(next);
                        tracker.take_back(next, next);
                        tracker.take_back(again, next);
                    }
                }
                let runs = tracker.assuming(0);
                let states: Vec<_> = (0..model.len()).map(|offset| runs.at(offset as i64)).collect();
                prop_assert_eq!(&states[..], &model[..]);
                let unfinished = || (0..model.len()).filter(|&offset| model[offset] != State::Finished);
                prop_assert_eq!(Some(runs.base() as usize), unfinished().next());
                prop_assert_eq!(runs.unfinished_below(50), unfinished().filter(|&o| o < 50).count() as u64);
            }
        }
    }
}
