//! Turns settlements into few frames: one ack for the finished prefix, single acks past a straggler.

use std::collections::BTreeSet;

use onceq_core::backend::Settlement;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    Requeue(u64),
    AckUpTo(u64),
    Ack(u64),
}

/// Which tags of a channel are settled. Tags count up from 1, so one that was never seen stays open and
/// no multiple ack can cover it.
#[derive(Debug, Default)]
pub(super) struct Acks {
    highest_settled: u64,
    /// The open tags below `highest_settled`.
    stragglers: BTreeSet<u64>,
}

impl Acks {
    /// The frames to send, in order. A tag that is not open would close the channel, and is left out.
    pub(super) fn settle(
        &mut self,
        batch: impl Iterator<Item = (u64, Settlement)>,
        highest_delivered: u64,
    ) -> Vec<Frame> {
        let mut batch: Vec<_> = batch.filter(|(tag, _)| *tag <= highest_delivered).collect();
        batch.sort_by_key(|(tag, _)| *tag);
        batch.retain(|(tag, _)| self.close(*tag));
        let first_open = self.stragglers.first().copied().unwrap_or(u64::MAX);
        let tags = |wanted| batch.iter().filter(move |(_, how)| *how == wanted).map(|(tag, _)| *tag);
        let prefix = tags(Settlement::Ack).take_while(|tag| *tag < first_open).last();
        // Requeues go first, or the multiple ack would cover them.
        (tags(Settlement::Release).map(Frame::Requeue))
            .chain(prefix.map(Frame::AckUpTo))
            .chain(tags(Settlement::Ack).filter(|tag| *tag > first_open).map(Frame::Ack))
            .collect()
    }

    /// How many tags above `after`, up to `highest_delivered`, are open.
    pub(super) fn open_after(&self, after: u64, highest_delivered: u64) -> u64 {
        let stragglers = self.stragglers.range(after + 1..).count() as u64;
        stragglers + highest_delivered.saturating_sub(self.highest_settled.max(after))
    }

    fn close(&mut self, tag: u64) -> bool {
        if tag <= self.highest_settled {
            return self.stragglers.remove(&tag);
        }
        self.stragglers.extend(self.highest_settled + 1..tag);
        self.highest_settled = tag;
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_prefix_takes_one_frame_and_a_straggler_holds_nothing_back() {
        let mut acks = Acks::default();
        let mut ack = |tags: &[u64]| acks.settle(tags.iter().map(|tag| (*tag, Settlement::Ack)), 9);
        assert_eq!(ack(&[2, 1, 3]), [Frame::AckUpTo(3)]);
        assert_eq!(ack(&[4, 6, 7]), [Frame::AckUpTo(4), Frame::Ack(6), Frame::Ack(7)]);
        assert_eq!(ack(&[8, 5, 9]), [Frame::AckUpTo(9)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_frames_settle_exactly_what_was_asked(batches in vec(vec((0..34u64, any::<bool>()), 0..12), 0..12)) {
            let how = |ack| if ack { Settlement::Ack } else { Settlement::Release };
            let mut acks = Acks::default();
            let mut asked = [None; 31];
            let mut broker = [None; 31];
            for batch in batches {
                for &(tag, ack) in batch.iter().filter(|(tag, _)| (1..=30).contains(tag)) {
                    asked[tag as usize].get_or_insert(how(ack));
                }
                for frame in acks.settle(batch.iter().map(|&(tag, ack)| (tag, how(ack))), 30) {
                    let (first, last, ack) = match frame {
                        Frame::Requeue(tag) => (tag, tag, false),
                        Frame::Ack(tag) => (tag, tag, true),
                        Frame::AckUpTo(tag) => (1, tag, true),
                    };
                    prop_assert_eq!(broker[last as usize], None);
                    for tag in first..=last {
                        broker[tag as usize].get_or_insert(how(ack));
                    }
                }
                prop_assert_eq!(broker, asked);
                let open = broker[11..].iter().filter(|state| state.is_none()).count();
                prop_assert_eq!(acks.open_after(10, 30), open as u64);
            }
        }
    }
}
