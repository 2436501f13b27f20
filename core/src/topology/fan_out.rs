//! Publishing by kind: one copy, with one id, for each subscribed queue.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::backend::Address;
use crate::store::OutboxEntry;
use crate::{Bus, Error, ErrorKind, IntoMessage, Message, Result};

impl Bus {
    /// Publishes to every queue that subscribes to the message's kind, and returns its id once the broker
    /// has confirmed each copy. The routes are those that this bus [follows](Bus::follow).
    ///
    /// A kind with no subscriber is [`ErrorKind::NotFound`]. The copies are not atomic: after a failure,
    /// [`Error::reached`] names the queues that have theirs.
    pub async fn publish(&self, message: impl IntoMessage) -> Result<String> {
        self.ensure_open()?;
        let message = self.prepare(message)?;
        let queues = self.subscribers(&message.kind).await?;
        let confirmations = queues.iter().map(|queue| {
            let publisher = self.publisher(queue);
            let (item, confirmation) = publisher.item(message.clone());
            publisher.enqueue([item]);
            confirmation.wait()
        });
        let (mut reached, mut missed, mut errors) = (Vec::new(), Vec::new(), Vec::new());
        for (queue, result) in queues.iter().zip(join_all(confirmations).await) {
            if result.is_ok() { &mut reached } else { &mut missed }.push(queue.queue().to_owned());
            errors.extend(result.err());
        }
        // The caller must hear of a doubt about any copy.
        let Some(error) = errors.into_iter().max_by_key(Error::may_have_arrived) else {
            return Ok(message.id);
        };
        let doing = format!("cannot publish {:?} to {}", message.kind, missed.join(", "));
        Err(error.context(doing).after_reaching(reached))
    }

    /// Checks a message for every subscriber of its kind, to be written with a store's `enqueue`.
    ///
    /// There is an entry for each subscriber, so that one that is down holds up no other. A bus that
    /// follows no routes gives a single entry, whose subscribers the [`Relay`](crate::Relay) looks up.
    pub async fn outbox_entries(&self, message: impl IntoMessage) -> Result<Vec<OutboxEntry>> {
        let message = self.prepare(message)?;
        let entry = |queue: Option<&Address>, message: &Message| OutboxEntry {
            namespace: self.namespace().to_owned(),
            queue: queue.map(|queue| queue.queue().to_owned()),
            message: message.clone(),
        };
        Ok(match self.routes().table().await? {
            Some(table) => {
                table.subscribers(&message.kind)?.iter().map(|q| entry(Some(q), &message)).collect()
            }
            None => vec![entry(None, &message)],
        })
    }

    pub(crate) async fn subscribers(&self, kind: &str) -> Result<Arc<Vec<Address>>> {
        let table = self.routes().table().await?.ok_or_else(|| {
            let why = format!("no route for {kind:?}: this bus has no topology; apply or follow one first");
            Error::new(ErrorKind::NotFound, why)
        })?;
        table.subscribers(kind).cloned()
    }
}
