//! Turns single publishes into batches. There is no timer: a message goes at once if a slot is free, and
//! otherwise gathers with others until one is.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Instrument;

use crate::backend::{Address, Backend, Part};
use crate::lanes::{Keyed, Lanes};
use crate::retry::outage_pause;
use crate::telemetry::{PublishMeters, send_span};
use crate::{Error, ErrorKind, Message, Result};

/// How long one batch may take, reconnection included.
pub(crate) const PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);
/// Small enough to cross a slow link well inside the timeout.
const BATCH_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct Publisher {
    backend: Arc<dyn Backend>,
    address: Address,
    slots: usize,
    /// Whether a key's next message must wait for the confirmation of its last.
    one_per_key: bool,
    meters: PublishMeters,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    ready: VecDeque<Item>,
    lanes: Lanes<Item>,
    senders: usize,
}

#[derive(Debug)]
pub(crate) struct Item {
    message: Arc<Message>,
    reply: oneshot::Sender<Result<()>>,
}

impl Keyed for Item {
    fn key(&self) -> Option<&str> {
        self.message.sequence_key.as_deref()
    }
}

/// The caller's end of an [`Item`].
pub(crate) struct Confirmation {
    id: String,
    reply: oneshot::Receiver<Result<()>>,
}

impl Confirmation {
    pub(crate) async fn wait(self) -> Result<String> {
        let stopped = |_| Error::new(ErrorKind::Closed, "the runtime stopped").in_doubt();
        self.reply.await.map_err(stopped)?.map(|()| self.id)
    }
}

impl Publisher {
    pub(crate) fn new(backend: Arc<dyn Backend>, address: Address) -> Arc<Self> {
        let capabilities = backend.capabilities();
        let one_per_key = address.ordered && !capabilities.prefix_publish;
        // The prefix promise holds within a batch, so such batches must not overlap.
        let slots = if address.ordered && !one_per_key { 1 } else { capabilities.publish_slots.max(1) };
        let meters = PublishMeters::new(capabilities.broker, address.queue());
        Arc::new(Self { backend, address, slots, one_per_key, meters, state: Mutex::default() })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) fn item(&self, message: Message) -> (Item, Confirmation) {
        let (sender, reply) = oneshot::channel();
        let id = message.id.clone();
        (Item { message: Arc::new(message), reply: sender }, Confirmation { id, reply })
    }

    /// Queues all items under one lock, so that none can miss the failure of an earlier one.
    pub(crate) fn enqueue(self: &Arc<Self>, items: impl IntoIterator<Item = Item>) {
        let mut state = self.state.lock();
        for item in items {
            let ready = if self.one_per_key { state.lanes.enter(item) } else { Some(item) };
            state.ready.extend(ready);
        }
        self.fill_a_slot(&mut state);
    }

    fn fill_a_slot(self: &Arc<Self>, state: &mut State) {
        if state.senders < self.slots && !state.ready.is_empty() {
            state.senders += 1;
            tokio::spawn(self.clone().send_until_empty());
        }
    }

    async fn send_until_empty(self: Arc<Self>) {
        while let Some(items) = self.next_batch() {
            let batch: Vec<_> = items.iter().map(|item| item.message.clone()).collect();
            let started = Instant::now();
            let span = send_span(self.backend.capabilities().broker, self.address.queue(), batch.len());
            let results = send(&*self.backend, &self.address, Part::Main, &batch).instrument(span).await;
            self.meters.sent(&results, started.elapsed());
            self.advance(&items, &results, started.elapsed() >= PUBLISH_TIMEOUT);
            for (item, result) in items.into_iter().zip(results) {
                let _ = item.reply.send(result);
            }
        }
    }

    fn next_batch(self: &Arc<Self>) -> Option<Vec<Item>> {
        let mut state = self.state.lock();
        let mut bytes = 0;
        let fits = |item: &&Item| {
            let first = bytes == 0;
            bytes += item.message.footprint();
            first || bytes <= BATCH_BYTES
        };
        let most = self.backend.capabilities().publish_batch.max(1);
        let count = state.ready.iter().take(most).take_while(fits).count();
        if count == 0 {
            state.senders -= 1;
            return None;
        }
        let items = state.ready.drain(..count).collect();
        self.fill_a_slot(&mut state);
        Some(items)
    }

    /// Lets the followers of confirmed messages go, and fails those of the others.
    fn advance(&self, items: &[Item], results: &[Result<()>], timed_out: bool) {
        let mut state = self.state.lock();
        let State { ready, lanes, .. } = &mut *state;
        let mut failed_keys = HashSet::new();
        let mut unsent = Vec::new();
        for (item, result) in items.iter().zip(results).filter(|_| self.address.ordered) {
            let Some(key) = item.key() else { continue };
            if result.is_err() {
                failed_keys.insert(key);
                unsent.extend(lanes.followers(key).map(std::mem::take).unwrap_or_default());
            }
            ready.extend(lanes.leave(key));
        }
        if !failed_keys.is_empty() {
            let follows = |item: &Item| item.key().is_some_and(|key| failed_keys.contains(key));
            let (followers, others): (VecDeque<_>, _) = ready.drain(..).partition(follows);
            unsent.extend(followers);
            *ready = others;
        }
        refuse(unsent, &behind_a_failure());
        if timed_out {
            // Otherwise each waiting batch would take a whole timeout of its own.
            let mut unsent = lanes.take_waiting();
            ready.iter().filter_map(Keyed::key).for_each(|key| drop(lanes.leave(key)));
            unsent.extend(ready.drain(..));
            refuse(unsent, &Error::unavailable("not sent, because the broker does not answer"));
        }
    }
}

fn refuse(items: Vec<Item>, error: &Error) {
    for item in items {
        let _ = item.reply.send(Err(error.clone()));
    }
}

pub(crate) fn behind_a_failure() -> Error {
    Error::new(ErrorKind::Refused, "not sent, because an earlier message of its sequence key failed")
}

/// Publishes one batch. It goes again only while none of it can have arrived, so this adds no copy and
/// changes no order.
pub(crate) async fn send(
    backend: &dyn Backend,
    address: &Address,
    part: Part,
    batch: &[Arc<Message>],
) -> Vec<Result<()>> {
    let deadline = Instant::now() + PUBLISH_TIMEOUT;
    let unsent = |result: &Result<()>| matches!(result, Err(error) if error.kind() == ErrorKind::Unavailable && !error.may_have_arrived());
    let mut failures = 0;
    loop {
        let Ok(mut results) = timeout_at(deadline, backend.publish(address, part, batch)).await else {
            let why = format!("the broker did not confirm within {PUBLISH_TIMEOUT:?}");
            return vec![Err(Error::unavailable(why).in_doubt()); batch.len()];
        };
        results.resize_with(batch.len(), || Err(Error::unavailable("the backend gave no result").in_doubt()));
        if batch.is_empty() || !results.iter().all(unsent) {
            return results;
        }
        sleep(outage_pause(failures)).await;
        failures += 1;
        if Instant::now() >= deadline {
            return results;
        }
    }
}
