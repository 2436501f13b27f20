//! The Amazon SQS backend of onceq.
//!
//! ```no_run
//! # async fn example() -> onceq_core::Result<()> {
//! let sqs = onceq_sqs::Sqs::connect("sqs://eu-west-1".parse()?).await?;
//! # Ok(())
//! # }
//! ```

mod api;
mod backend;
mod batch;
mod connect;
mod directory;
mod error;
mod names;
mod publish;
mod subscription;
mod topology;
mod wire;

pub use backend::Sqs;

/// The same cases on every run, and no files left behind.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
