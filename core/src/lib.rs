//! The engine of onceq, and the traits that brokers and stores implement.

pub mod backend;
mod error;
mod message;
pub mod store;
mod text;

pub use error::{BoxError, Error, ErrorKind, Result};
pub use message::{IntoMessage, JSON, Message, Progress, Reason, Task, Verdict};
