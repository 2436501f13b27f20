//! Starts a consumer's tasks, and stops them in two stages.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Stats;
use super::feeder::Alarm;
use super::holds::Holds;
use super::job::Job;
use super::monitor::Organ;
use super::schedule::Schedule;
use super::settings::Settings;
use crate::backend::CancellationToken;
use crate::handler::Effect;
use crate::window::Window;
use crate::{Bus, Relay, Result};

/// How long the store may take over the last rows and follow-ups. Others pick up what is left.
const LAST_CALL: Duration = Duration::from_secs(3);

/// What a running consumer's tasks share.
pub(super) struct Engine {
    pub(super) settings: Settings,
    /// The queue's name in the store.
    pub(super) store_key: String,
    pub(super) schedule: Arc<Schedule>,
    pub(super) holds: Arc<Holds>,
    pub(super) rows_due: Alarm,
    pub(super) suspects_sent: Notify,
    pub(super) stopping: CancellationToken,
}

/// Stops the engine even if the future that runs it is dropped.
struct Running(Arc<Engine>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stopping.cancel();
        self.0.settings.monitor.stopped();
    }
}

pub(super) async fn run(settings: Settings, signal: impl Future<Output = ()>) -> Result<Stats> {
    settings.check()?;
    let rows = (settings.max_in_flight() / 4).max(settings.concurrency.min(settings.max_in_flight()));
    let engine = Arc::new(Engine {
        store_key: settings.queue.address().qualified(),
        schedule: Arc::new(Schedule::new(&settings)),
        holds: Holds::new(Window::new(rows, settings.max_bytes.div_ceil(4))),
        rows_due: Alarm::default(),
        suspects_sent: Notify::new(),
        stopping: CancellationToken::new(),
        settings,
    });
    let running = Running(engine.clone());
    engine.serve(signal).await?;
    drop(running);
    Ok(engine.settings.monitor.stats())
}

impl Engine {
    async fn serve(self: &Arc<Self>, signal: impl Future<Output = ()>) -> Result<()> {
        let Settings { queue, store, monitor, .. } = &self.settings;
        let mut intake = AbortOnDropHandle::new(tokio::spawn(self.clone().take_in()));
        let (mut workers, mut services) = (JoinSet::new(), JoinSet::new());
        for _ in 0..self.settings.concurrency {
            workers.spawn(self.clone().work());
        }
        if !queue.is_ordered() {
            workers.spawn(self.clone().try_suspects());
        }
        let relay = store.clone().filter(|_| self.settings.has_handler(Effect::Transactional));
        let relay = relay.map(|store| Relay::new(queue.bus().clone(), store));
        let finished = CancellationToken::new();
        let relay = relay.map(|relay| relay.run_until(finished.clone().cancelled_owned()));
        let relay = relay.map(|relay| AbortOnDropHandle::new(tokio::spawn(relay)));
        if let Some(store) = store {
            services.spawn(self.clone().feed(store.clone()));
            services.spawn(self.clone().keep_holds(store.clone()));
        }
        monitor.well(Organ::Life);

        let result = tokio::select! {
            biased;
            () = signal => Ok(()),
            () = queue.bus().closed().cancelled() => Err(Bus::closed_error()),
            // A task ends early only by a bug. Going on without it would hide a stall.
            Err(bug) = &mut intake => std::panic::resume_unwind(bug.into_panic()),
            Some(Err(bug)) = workers.join_next() => std::panic::resume_unwind(bug.into_panic()),
            Some(Err(bug)) = services.join_next() => std::panic::resume_unwind(bug.into_panic()),
        };

        self.stopping.cancel();
        monitor.stopping();
        let link = intake.await.ok().flatten();
        self.schedule.close();
        if timeout(self.settings.grace, async { while workers.join_next().await.is_some() {} }).await.is_err()
        {
            tracing::warn!(
                queue = queue.name(),
                "handlers did not finish in the grace period; cancelling them"
            );
        }
        workers.shutdown().await;
        services.shutdown().await;
        self.schedule.close();
        finished.cancel();

        let close_link = async {
            if let Some(link) = &link
                && let Err(error) = link.close().await
            {
                tracing::warn!(queue = queue.name(), %error, "the last acknowledgements may not have arrived");
            }
        };
        let leave_store = timeout(LAST_CALL, async {
            if let Some(store) = store {
                let _ = self.holds.hand_back(&**store, &self.store_key).await;
            }
            if let Some(relay) = relay {
                let _ = relay.await;
            }
        });
        let _ = tokio::join!(biased; close_link, leave_store);
        result
    }

    /// Puts jobs back after a wait that occupies no worker. Lost jobs only fill the window, so the wait
    /// ends once all are.
    pub(super) fn put_back_after(&self, wait: Duration, jobs: Vec<Job>) {
        let schedule = self.schedule.clone();
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(async move {
            let _ = timeout(wait, join_all(jobs.iter().map(|job| job.lease().cancelled()))).await;
            schedule.put_back(jobs);
        }));
    }
}
