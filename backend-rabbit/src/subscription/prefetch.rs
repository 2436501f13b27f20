//! Chooses the prefetch of an unordered queue. AMQP counts messages, not bytes, so it starts at one and
//! follows the sizes that arrive.

use onceq_core::backend::Intake;

/// Three steps reach any useful window, and each rests on a larger sample.
const MAX_GROWTH: usize = 32;

#[derive(Debug)]
pub(super) struct Prefetch {
    max_messages: usize,
    max_bytes: usize,
    current: usize,
    wanted: usize,
    typical_bytes: usize,
    seen_messages: usize,
    seen_bytes: usize,
}

impl Prefetch {
    pub(super) fn new(intake: &Intake) -> Self {
        Self {
            max_messages: intake.max_messages.clamp(1, u16::MAX.into()),
            max_bytes: intake.max_bytes,
            current: 1,
            wanted: 1,
            typical_bytes: 1,
            seen_messages: 0,
            seen_bytes: 0,
        }
    }

    pub(super) fn current(&self) -> u16 {
        self.current as u16
    }

    pub(super) fn wanted(&self) -> u16 {
        self.wanted as u16
    }

    /// Makes the wanted prefetch the current one.
    pub(super) fn adopt(&mut self) -> u16 {
        self.current = self.wanted;
        self.current()
    }

    /// Takes note of one or more arrivals.
    pub(super) fn observe(&mut self, messages: usize, bytes: usize) {
        self.seen_messages += messages;
        self.seen_bytes += bytes;
        if self.seen_messages < self.current && self.seen_bytes <= self.max_bytes {
            return;
        }
        let mean = std::mem::take(&mut self.seen_bytes) / std::mem::take(&mut self.seen_messages);
        // Large messages count at once and fade slowly, so that mixed sizes do not make it swing.
        self.typical_bytes = mean.max(self.typical_bytes.midpoint(mean)).max(1);
        let fits = (self.max_bytes / self.typical_bytes).clamp(1, self.max_messages);
        // A change costs a new consumer, so a small one is not worth it.
        let grows = fits >= (self.current * 2).min(self.max_messages) && fits > self.current;
        let shrinks = fits * 3 < self.current * 2;
        self.wanted = if grows || shrinks { fits.min(self.current * MAX_GROWTH) } else { self.current };
    }
}

#[cfg(test)]
mod tests {
    use onceq_core::backend::Part;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_comes_to_rest_near_the_tighter_limit(
            max_messages in 1..100_000usize,
            size_bits in vec(8..24u32, 1..5),
        ) {
            let (part, max_bytes, lease) = (Part::Main, 8 << 20, Default::default());
            let mut prefetch = Prefetch::new(&Intake { part, max_messages, max_bytes, lease, waits_on_broker: false });
            for size in size_bits.into_iter().map(|bits| 1usize << bits) {
                for _ in 0..30 {
                    prefetch.observe(prefetch.current, prefetch.current * size);
                    let window = usize::from(prefetch.adopt());
                    prop_assert!(window <= max_messages && window * size <= max_bytes * 3 / 2);
                }
                prop_assert!(prefetch.current * 2 >= (max_bytes / size).min(max_messages));
            }
        }
    }
}
