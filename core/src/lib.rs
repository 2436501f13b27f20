//! The engine of onceq, and the traits that brokers and stores implement. It knows no broker and no SQL.
//!
//! Services use the `onceq` crate, which re-exports this one and connects by URL.

pub mod backend;
mod bus;
mod consumer;
mod error;
mod foreign;
mod handler;
mod hop;
mod lanes;
mod link;
pub mod memory;
mod message;
mod publisher;
mod pull;
mod queue;
mod relay;
mod retry;
mod review;
mod shutdown;
mod status;
pub mod store;
mod telemetry;
mod text;
pub mod topology;
mod window;

pub use bus::{Bus, DEFAULT_NAMESPACE};
pub use bytes::Bytes;
pub use consumer::{Consumer, Health, Monitor, NoStore, Process, Stats};
pub use error::{BoxError, Error, ErrorKind, Result};
pub use foreign::adapt;
pub use handler::{AroundFn, BatchResults, Call, Classify, Failure, Input, Received, Tx, TxFn};
pub use jiff::Timestamp;
pub use message::{IntoMessage, JSON, Message, Progress, Reason, Task, Verdict};
pub use pull::{Delivery, Pull, Receiver};
pub use queue::Queue;
pub use relay::Relay;
pub use retry::Retry;
pub use review::{Decided, Discard, Page, Record, Replay, Review, Select};
pub use shutdown::shutdown_signal;
pub use status::{QueueStatus, Status};
pub use telemetry::Propagator;
