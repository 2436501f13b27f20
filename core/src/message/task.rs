//! Typed payloads, and how they become messages.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Message;
use crate::{Error, Result};

/// A payload with a kind, a schema and an effect key. It travels as JSON.
pub trait Task: Serialize + DeserializeOwned + Send + 'static {
    /// What to do, such as `invoice.reminder`.
    const KIND: &str;
    /// The version of this shape. Handlers for several versions of a kind may coexist.
    const SCHEMA: &str;

    /// Names the one effect that must not happen twice. Derive it from the business facts, not from a
    /// random value, so that a repeated request gets the same key.
    fn effect_key(&self) -> String;

    /// The object whose tasks an ordered queue keeps in order.
    fn sequence_key(&self) -> Option<String> {
        None
    }

    /// This task's number within its sequence key, for order across producers.
    fn sequence(&self) -> Option<u64> {
        None
    }

    /// The task as a message, to add headers or a delay before publishing.
    fn to_message(&self) -> Result<Message> {
        let body = serde_json::to_vec(self).map_err(|cause| {
            Error::invalid(format!("cannot encode a {} task", Self::KIND)).caused_by(cause)
        })?;
        let mut message = Message::json(Self::KIND, Self::SCHEMA, self.effect_key(), body);
        message.sequence_key = self.sequence_key();
        message.sequence = self.sequence();
        Ok(message)
    }
}

/// What can be published: a reference to a [`Task`], or a [`Message`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be published",
    note = "publish `&task`, where its type implements `onceq::Task`, or a `Message`"
)]
pub trait IntoMessage {
    /// The message to send.
    fn into_message(self) -> Result<Message>;
}

impl<T: Task> IntoMessage for &T {
    fn into_message(self) -> Result<Message> {
        self.to_message()
    }
}

impl IntoMessage for Message {
    fn into_message(self) -> Result<Message> {
        Ok(self)
    }
}
