//! The bound on the messages and bytes that a consumer holds.

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug)]
pub(crate) struct Window {
    max_messages: usize,
    max_bytes: usize,
    held: Mutex<Held>,
    freed: Notify,
}

#[derive(Debug, Default)]
struct Held {
    messages: usize,
    bytes: usize,
    /// The mean size in the last batch, to guess how many more will fit.
    typical_bytes: usize,
}

impl Window {
    pub(crate) fn new(max_messages: usize, max_bytes: usize) -> Self {
        Self { max_messages, max_bytes, held: Mutex::default(), freed: Notify::new() }
    }

    /// How many more messages to ask for. Sizes are unknown beforehand, so one batch may pass the bytes.
    pub(crate) fn room(&self) -> usize {
        let held = self.held.lock();
        let by_bytes = self.max_bytes.saturating_sub(held.bytes).div_ceil(held.typical_bytes.max(1));
        self.max_messages.saturating_sub(held.messages).min(by_bytes)
    }

    pub(crate) fn room_in_bytes(&self) -> usize {
        self.max_bytes.saturating_sub(self.held.lock().bytes)
    }

    /// For one waiter at a time.
    pub(crate) async fn wait_for_room(&self) -> usize {
        loop {
            match self.room() {
                0 => self.freed.notified().await,
                room => return room,
            }
        }
    }

    pub(crate) fn messages(&self) -> usize {
        self.held.lock().messages
    }

    pub(crate) fn take(&self, messages: usize, bytes: usize) {
        let mut held = self.held.lock();
        held.messages += messages;
        held.bytes += bytes;
        held.typical_bytes = bytes.checked_div(messages).unwrap_or(held.typical_bytes);
    }

    pub(crate) fn free(&self, messages: usize, bytes: usize) {
        let mut held = self.held.lock();
        held.messages -= messages;
        held.bytes -= bytes;
        drop(held);
        self.freed.notify_one();
    }
}
