//! Task queues on RabbitMQ, Kafka and SQS under one contract: nothing lost, doubled or reordered.
//!
//! ```
//! use onceq::{Failure, Task};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Resize {
//!     image: String,
//! }
//!
//! impl Task for Resize {
//!     const KIND: &str = "image.resize";
//!     const SCHEMA: &str = "1";
//!     fn effect_key(&self) -> String {
//!         format!("resize:{}", self.image)
//!     }
//! }
//!
//! async fn resize(task: Resize) -> Result<(), Failure> {
//!     println!("resizing {}", task.image);
//!     Ok(())
//! }
//!
//! # #[tokio::main] async fn main() -> onceq::Result<()> {
//! let queue = onceq::connect("memory://").await?.queue("images").await?;
//! queue.publish(&Resize { image: "cat.png".into() }).await?;
//! let stats = queue.consumer().on(resize).run_until_idle(std::time::Duration::ZERO).await?;
//! assert_eq!(stats.applied, 1);
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | choose a broker | [`connect()`], and the features `rabbit`, `kafka` and `sqs` |
//! | publish | [`Queue::publish`], [`Bus::publish`] by kind, [`Tx::publish`] or [`Queue::outbox_entry`] in a transaction |
//! | apply an effect once | [`Consumer::on_tx`], [`Consumer::on_external`], and the features `postgres` and `sqlite` |
//! | retry | [`Classify::temporary`], [`Retry`] |
//! | keep order | [`Bus::ordered_queue`], [`Task::sequence_key`] |
//! | decide on what stopped | [`Review`] |
//! | settle deliveries yourself | [`Queue::receiver`] |
//! | declare queues and routes | [`topology`] |
//! | read other producers' messages | [`adapt`] |
//! | test handlers | the feature `testing` |
//! | add a broker or a store | [`backend`], [`store`] |

mod connect;
#[cfg(feature = "testing")]
pub mod testing;

pub use connect::{connect, connect_backend, connect_store};
pub use onceq_core::*;
#[cfg(feature = "kafka")]
pub use onceq_kafka as kafka;
#[cfg(feature = "rabbit")]
pub use onceq_rabbit as rabbit;
#[cfg(feature = "postgres")]
pub use onceq_sql::Postgres;
#[cfg(feature = "sqlite")]
pub use onceq_sql::Sqlite;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use onceq_sql::sqlx;
#[cfg(feature = "sqs")]
pub use onceq_sqs as sqs;

/// Compiles the Rust snippets of the manual.
#[cfg(all(doctest, feature = "postgres", feature = "sqlite", feature = "sqs", feature = "testing"))]
mod manual {
    macro_rules! pages {
        ($($name:ident = $path:literal,)*) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )*};
    }

    pages! {
        readme = "../README.md",
        operations = "../docs/operations.md",
        sqs = "../docs/sqs.md",
        store = "../docs/store.md",
        testing = "../docs/testing.md",
        topology = "../docs/topology.md",
        wire_format = "../docs/wire-format.md",
    }
}
