//! Messages that were committed with a transaction and are not yet on the broker.

use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;

use crate::{Message, Result};

/// A checked message on its way to the outbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutboxEntry {
    /// The namespace of the bus whose relay sends it.
    pub namespace: String,
    /// The logical queue, or `None` for every subscriber of the message's kind. In a
    /// [`Backlog`](super::Backlog) it counts under `namespace.queue`, or under the namespace alone.
    pub queue: Option<String>,
    /// The message.
    pub message: Message,
}

/// An entry that a relay has taken.
#[derive(Debug)]
pub struct OutboxRow {
    /// As in [`OutboxEntry::queue`].
    pub queue: Option<String>,
    /// The message.
    pub message: Message,
    /// How often it was deferred.
    pub failures: u32,
}

/// What became of an outbox row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Relayed {
    /// The broker confirmed it: delete it.
    Sent,
    /// It stays as it is.
    Kept,
    /// It stays, counts a failure, and is left out for a time.
    Deferred {
        /// For how long.
        wait: Duration,
        /// Why, for whoever looks at the table.
        error: String,
    },
}

/// A relay's turn at the outbox.
#[async_trait]
pub trait OutboxBatch: Debug + Send {
    /// Records one result for each row, in order, and ends the turn.
    async fn finish(self: Box<Self>, results: &[Relayed]) -> Result<()>;
}
