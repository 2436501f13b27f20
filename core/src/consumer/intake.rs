//! Takes deliveries from the broker while there is room, and subscribes again whenever the link breaks.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::engine::Engine;
use super::job::Job;
use super::monitor::Organ;
use crate::backend::Part;
use crate::link::Link;
use crate::retry::outage_pause;
use crate::window::Window;
use crate::{Error, ErrorKind, Result};

/// A link that lasted this long was a recovery, not part of one outage.
const STEADY: Duration = Duration::from_secs(5);

impl Engine {
    /// Runs until the consumer stops, and returns the link so that running handlers can still ack.
    pub(super) async fn take_in(self: Arc<Self>) -> Option<Link> {
        let mut link = None;
        self.stopping.run_until_cancelled(self.keep_subscribed(&mut link)).await;
        link.inspect(Link::hold_releases)
    }

    async fn keep_subscribed(&self, link: &mut Option<Link>) {
        let (queue, monitor) = (&self.settings.queue, &self.settings.monitor);
        let intake = self.settings.intake(Part::Main);
        let window = Arc::new(Window::new(intake.max_messages, intake.max_bytes));
        let mut failures = 0;
        loop {
            let error = match Link::open(queue, &intake, window.clone()).await {
                Ok(opened) => {
                    monitor.well(Organ::Broker);
                    let since = Instant::now();
                    let Err(error) = self.receive(link.insert(opened), &window).await;
                    failures *= u32::from(since.elapsed() < STEADY);
                    error
                }
                Err(error) => error,
            };
            monitor.unwell(Organ::Broker, format_args!("the broker failed: {error}"));
            if let Some(broken) = link.take() {
                let _ = broken.close().await;
            }
            if error.kind() == ErrorKind::NotFound
                && let Err(error) = queue.bus().repair(queue.address()).await
            {
                monitor
                    .unwell(Organ::Broker, format_args!("the queue is missing and cannot be made: {error}"));
            }
            sleep(outage_pause(failures)).await;
            failures += 1;
        }
    }

    async fn receive(&self, link: &Link, window: &Window) -> Result<std::convert::Infallible, Error> {
        loop {
            let room = tokio::select! {
                biased;
                room = self.wait_for_room(window) => room,
                error = link.failed() => return Err(error),
            };
            let arrivals = link.receive(room).await?;
            self.admit(arrivals.into_iter().map(|arrival| Job::delivered(arrival, &self.settings)).collect());
        }
    }

    async fn wait_for_room(&self, window: &Window) -> usize {
        while self.settings.monitor.is_unwell(Organ::Store) {
            sleep(outage_pause(0)).await;
        }
        window.wait_for_room().await
    }

    pub(super) fn admit(&self, jobs: Vec<Job>) {
        if !jobs.is_empty() {
            self.settings.monitor.received(jobs.len());
            self.schedule.add(jobs);
        }
    }
}
