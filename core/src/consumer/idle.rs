//! Notices that a queue has nothing left to do, anywhere.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Monitor;
use crate::store::Store;
use crate::{Queue, Result};

pub(super) async fn wait(queue: Queue, store: Option<Arc<dyn Store>>, monitor: Monitor, quiet: Duration) {
    let pause = (quiet / 4).clamp(Duration::from_millis(20), Duration::from_millis(500));
    let mut last = monitor.stats();
    let mut empty_since = None;
    loop {
        sleep(pause).await;
        let stats = monitor.stats();
        // While this worker is busy, nobody else need be asked.
        let resting = stats == last && stats.in_flight == 0 && monitor.health().is_healthy();
        last = stats;
        let staleness =
            if resting { empty_as_of(&queue, store.as_deref()).await.ok().flatten() } else { None };
        // One look can miss a message on its way between the broker and the store, so it takes two.
        match (staleness, empty_since) {
            (None, _) => empty_since = None,
            (Some(_), None) => empty_since = Some(Instant::now()),
            (Some(staleness), Some(since)) if since.elapsed() >= quiet.max(staleness) => return,
            _ => {}
        }
    }
}

/// How old the figures may be, if they show nothing to do.
async fn empty_as_of(queue: &Queue, store: Option<&dyn Store>) -> Result<Option<Duration>> {
    let counts = queue.bus().backend().count(queue.address()).await?;
    let mut left = counts.ready + counts.in_flight.unwrap_or_default() + counts.delayed + counts.isolated;
    if let Some(store) = store.filter(|_| left == 0) {
        let backlogs = store.backlog(Some(&queue.address().qualified())).await?;
        left = backlogs.iter().map(|backlog| backlog.waiting + backlog.outbox).sum();
    }
    Ok((left == 0).then_some(counts.staleness))
}
