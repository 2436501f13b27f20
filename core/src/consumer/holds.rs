//! The rows and claims that a consumer holds in the store: it renews them, and hands rows back at the end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use uuid::Uuid;

use crate::Result;
use crate::backend::CancellationToken;
use crate::store::{Hold, Store};
use crate::window::Window;

#[derive(Debug)]
pub(super) struct Holds {
    /// Rows have a window of their own, so that a backlog on the broker cannot starve them.
    pub(super) window: Window,
    live: Mutex<BTreeMap<Hold, CancellationToken>>,
    abandoned: Mutex<Vec<(Uuid, Uuid)>>,
}

/// Renewed until it is dropped.
#[derive(Debug)]
pub(super) struct Held {
    holds: Arc<Holds>,
    hold: Hold,
    pub(super) lost: CancellationToken,
}

/// Dropped before it is finished, the row is handed back.
#[derive(Debug)]
pub(super) struct HeldRow {
    pub(super) held: Held,
    pub(super) identity: Uuid,
    token: Uuid,
    bytes: usize,
    finished: bool,
}

impl Holds {
    pub(super) fn new(window: Window) -> Arc<Self> {
        Arc::new(Self { window, live: Mutex::default(), abandoned: Mutex::default() })
    }

    pub(super) fn hold(self: &Arc<Self>, hold: Hold) -> Held {
        let lost = CancellationToken::new();
        self.live.lock().insert(hold.clone(), lost.clone());
        Held { holds: self.clone(), hold, lost }
    }

    pub(super) fn hold_row(self: &Arc<Self>, identity: Uuid, token: Uuid, bytes: usize) -> HeldRow {
        self.window.take(1, bytes);
        HeldRow { held: self.hold(Hold::Row { identity, token }), identity, token, bytes, finished: false }
    }

    /// Only the store's word loses a hold. While it is away, handlers run on, and their results wait.
    pub(super) async fn renew(&self, store: &dyn Store, queue: &str, lease: Duration) -> Result<()> {
        let (holds, losses): (Vec<_>, Vec<_>) = self.live.lock().clone().into_iter().unzip();
        if !holds.is_empty() {
            let kept = store.renew(queue, &holds, lease).await?;
            losses.iter().zip(kept).filter(|(_, kept)| !kept).for_each(|(lost, _)| lost.cancel());
        }
        Ok(())
    }

    pub(super) async fn hand_back(&self, store: &dyn Store, queue: &str) -> Result<()> {
        let rows = std::mem::take(&mut *self.abandoned.lock());
        if rows.is_empty() { Ok(()) } else { store.hand_back(queue, &rows).await }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.holds.live.lock().remove(&self.hold);
    }
}

impl HeldRow {
    pub(super) fn finish(mut self) {
        self.finished = true;
    }
}

impl Drop for HeldRow {
    fn drop(&mut self) {
        let holds = &self.held.holds;
        holds.window.free(1, self.bytes);
        if !self.finished {
            holds.abandoned.lock().push((self.identity, self.token));
        }
    }
}
