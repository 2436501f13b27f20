//! Brings waiting messages back from the store when they are due, and so also probes whether it is up.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use uuid::Uuid;

use super::engine::Engine;
use super::job::Job;
use super::monitor::Organ;
use crate::Error;
use crate::retry::outage_pause;
use crate::store::{DueRow, Lease, Store};

/// Bounds how late a row is found that another process made due.
const POLL: Duration = Duration::from_secs(1);
/// Rows that fall due one after another are taken together, at this cost in lateness.
const GATHER: Duration = Duration::from_millis(10);

/// Wakes its one waiter at the earliest time that anyone has set.
#[derive(Debug, Default)]
pub(super) struct Alarm {
    at: Mutex<Option<Instant>>,
    moved: Notify,
}

impl Alarm {
    pub(super) fn set(&self, after: Duration) {
        let (time, mut at) = (Instant::now() + after, self.at.lock());
        if at.is_none_or(|at| time < at) {
            *at = Some(time);
            self.moved.notify_one();
        }
    }

    /// Waits for the alarm, or at most for `longest`.
    pub(super) async fn wait(&self, longest: Duration) {
        self.set(longest);
        loop {
            let Some(at) = *self.at.lock() else { return };
            if at <= Instant::now() {
                *self.at.lock() = None;
                return;
            }
            tokio::select! {
                biased;
                () = self.moved.notified() => {}
                () = sleep_until(at) => {}
            }
        }
    }
}

impl Engine {
    pub(super) async fn feed(self: Arc<Self>, store: Arc<dyn Store>) {
        let window = &self.holds.window;
        let mut failures = 0;
        while !self.stopping.is_cancelled() {
            let (room, lease) =
                (window.room(), Lease { token: Uuid::new_v4(), duration: self.settings.policy.lease });
            match store.take_due(&self.store_key, lease, room, window.room_in_bytes()).await {
                Ok(due) => {
                    failures = 0;
                    self.settings.monitor.well(Organ::Store);
                    self.schedule.pause(false);
                    let full = due.rows.len() == room;
                    self.admit(due.rows.into_iter().map(|row| self.job_for(row, lease.token)).collect());
                    if full || window.room() == 0 {
                        let _ = timeout(POLL, window.wait_for_room()).await;
                    } else {
                        self.rows_due.wait(due.next.unwrap_or(POLL).clamp(GATHER, POLL)).await;
                    }
                }
                Err(error) => {
                    self.store_failed(&error);
                    sleep(outage_pause(failures)).await;
                    failures += 1;
                }
            }
        }
    }

    pub(super) async fn keep_holds(self: Arc<Self>, store: Arc<dyn Store>) {
        let lease = self.settings.policy.lease;
        loop {
            sleep(lease / 4).await;
            let renewed = self.holds.renew(&*store, &self.store_key, lease).await;
            if let Err(error) = renewed.and(self.holds.hand_back(&*store, &self.store_key).await) {
                self.store_failed(&error);
            }
        }
    }

    /// Stops work and intake until the feeder's next call goes through.
    pub(super) fn store_failed(&self, error: &Error) {
        if error.kind() != crate::ErrorKind::Contended {
            self.settings.monitor.unwell(Organ::Store, format_args!("the store failed: {error}"));
            self.schedule.pause(true);
            self.rows_due.set(outage_pause(2));
        }
    }

    fn job_for(&self, row: DueRow, token: Uuid) -> Job {
        let held = self.holds.hold_row(row.identity, token, row.message.footprint());
        Job::due(row, held, &self.settings)
    }
}
