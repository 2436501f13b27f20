//! The messages of scenarios, and their publishing. An id is its own effect key, and on an ordered queue
//! its letters are its sequence key: `A2` follows `A1`.

use anyhow::{Context, Result};
use onceq::{Message, Task};

use super::Stage;
use crate::history::{Sent, Step};
use crate::worker::Errand;

/// A message, or the id of an [`errand`].
pub(crate) trait Mail: Send {
    fn message(self) -> Message;
}

impl Mail for Message {
    fn message(self) -> Message {
        self
    }
}

impl Mail for &str {
    fn message(self) -> Message {
        errand(self)
    }
}

impl Mail for &String {
    fn message(self) -> Message {
        errand(self)
    }
}

pub(crate) fn errand(id: &str) -> Message {
    Errand { text: id.into() }.to_message().expect("text can be written as JSON").with_id(id)
}

pub(crate) fn numbered(key: &str, number: u64) -> Message {
    errand(&format!("{key}{number}")).in_sequence(key, number)
}

/// `m1`, `m2` and so on.
pub(crate) fn ids(prefix: &str, count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("{prefix}{number}")).collect()
}

impl Stage {
    /// Fails unless the broker confirms them all.
    pub(crate) async fn publish(&self, mail: impl IntoIterator<Item = impl Mail>) -> Result<()> {
        let messages: Vec<_> = mail.into_iter().map(|mail| self.message(mail)).collect();
        for (message, result) in messages.iter().zip(self.try_publish(&messages).await) {
            result.with_context(|| format!("{} was not published", message.id))?;
        }
        Ok(())
    }

    pub(crate) async fn try_publish(&self, messages: &[Message]) -> Vec<onceq::Result<String>> {
        let results = self.queue.publish_all(messages.to_vec()).await;
        messages.iter().zip(&results).for_each(|(message, result)| self.sent(message, result.as_ref().err()));
        results
    }

    /// Publishes until the broker confirms, as a producer does that has just met an outage.
    pub(crate) async fn insist(&self, id: &str) -> Result<()> {
        self.poll(|| async {
            Ok(self.publish([id]).await.map_err(|error| format!("a confirmation: {error:#}")))
        })
        .await
    }

    pub(crate) fn message(&self, mail: impl Mail) -> Message {
        let mut message = mail.message();
        if self.queue.is_ordered() {
            message.sequence_key.get_or_insert_with(|| message.id.trim_end_matches(char::is_numeric).into());
        }
        message
    }

    /// Tells the checker of a publish. One that surely failed must have no effect.
    pub(crate) fn sent(&self, message: &Message, error: Option<&onceq::Error>) {
        if error.is_some_and(|error| !error.may_have_arrived()) {
            return;
        }
        let Message { id, effect_key, sequence_key, sequence, .. } = message.clone();
        let (queue, key) = (self.queue.name().into(), sequence_key.filter(|_| self.queue.is_ordered()));
        let sent = Sent { queue, id, effect_key, key, sequence, confirmed: error.is_none() };
        self.script.write(|history| history.sent.push(sent));
        self.mark(&message.id, Step::Published);
    }
}
