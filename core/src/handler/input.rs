//! What a handler can take as its argument, and what a batch handler can return.

use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::Failure;
use crate::backend::Counting;
use crate::{Message, Reason, Task};

/// A task together with its envelope and its history.
///
/// A handler that takes `Received<Bytes>` gets the raw body of every message that no typed handler takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received<T = ()> {
    /// The decoded body.
    pub task: T,
    /// The envelope and the raw body.
    pub message: Arc<Message>,
    /// 1 at first, and one more after each failure.
    pub attempt: u32,
    /// How often this copy was delivered for this attempt, this time included.
    pub delivery_count: u32,
    /// How exact that count is.
    pub counting: Counting,
}

impl<T> Received<T> {
    /// Whether this copy was delivered before. Another copy may have been, whatever this says.
    pub fn redelivered(&self) -> bool {
        self.delivery_count > 1
    }

    fn with<U>(&self, task: U) -> Received<U> {
        let Self { attempt, delivery_count, counting, .. } = *self;
        Received { task, message: self.message.clone(), attempt, delivery_count, counting }
    }
}

/// A handler's argument: a [`Task`], a [`Received`] task, or `Received<Bytes>`.
#[diagnostic::on_unimplemented(
    message = "a handler cannot take `{Self}`",
    note = "it takes a type that implements `onceq::Task`, by value; or `Received<T>`; or `Received<Bytes>`"
)]
pub trait Input: Sized + Send + 'static {
    /// The kind and schema that it takes, or `None` for all that have no handler of their own.
    #[doc(hidden)]
    const ROUTE: Option<(&'static str, &'static str)>;

    #[doc(hidden)]
    fn extract(received: &Received) -> Result<Self, Failure>;
}

#[diagnostic::do_not_recommend]
impl<T: Task> Input for T {
    const ROUTE: Option<(&'static str, &'static str)> = Some((T::KIND, T::SCHEMA));

    fn extract(received: &Received) -> Result<Self, Failure> {
        decode(&received.message.body).map_err(|cause| Failure::because(Reason::Undecodable, cause))
    }
}

impl<T: Task> Input for Received<T> {
    const ROUTE: Option<(&'static str, &'static str)> = T::ROUTE;

    fn extract(received: &Received) -> Result<Self, Failure> {
        Ok(received.with(T::extract(received)?))
    }
}

impl Input for Received<Bytes> {
    const ROUTE: Option<(&'static str, &'static str)> = None;

    fn extract(received: &Received) -> Result<Self, Failure> {
        Ok(received.with(received.message.body.clone()))
    }
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(body)
}

/// What a batch handler returns inside `Ok`: `()` if all went well, or a result for each message.
pub trait BatchResults: Send + 'static {
    #[doc(hidden)]
    fn into_each(self) -> Option<Vec<Result<(), Failure>>>;
}

impl BatchResults for () {
    fn into_each(self) -> Option<Vec<Result<(), Failure>>> {
        None
    }
}

impl BatchResults for Vec<Result<(), Failure>> {
    fn into_each(self) -> Option<Vec<Result<(), Failure>>> {
        Some(self)
    }
}
