//! Per-record acknowledgements and delivery counts on top of one committed offset. Nothing here does I/O.

mod checkpoint;
mod runs;
mod tracker;

pub(crate) use checkpoint::{Checkpoint, Resumed, resume};
pub(crate) use tracker::Tracker;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
