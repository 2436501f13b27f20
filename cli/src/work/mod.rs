//! `onceq work`: a consumer whose handler is a command.

mod handler;
mod program;

use std::ffi::OsString;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::value_parser;
use futures_util::future::OptionFuture;
use onceq::backend::CancellationToken;
use onceq::{Consumer, Queue, Retry, Stats};
use serde_json::json;

use crate::options::{Global, duration, needs_store, queue_name};
use crate::output;
use crate::signals::Signals;
use handler::Handler;

/// How long the outcome of a command that ran up to its deadline may take to record at shutdown.
const TIME_TO_RECORD: Duration = Duration::from_secs(10);

pub(crate) const HELP: &str = r#"The command runs with no shell and gets the payload on stdin. Its environment has:
  ONCEQ_ID, ONCEQ_KIND, ONCEQ_SCHEMA, ONCEQ_EFFECT_KEY, ONCEQ_ATTEMPT,
  ONCEQ_SEQUENCE_KEY, ONCEQ_SEQUENCE
Its exit status decides:
  0       the effect is applied
  75      nothing happened; try again later
  other   the message goes to review
With a store, an effect key runs once. Without one, a message runs at least once.

Examples:
  onceq work billing.reminders -- ./send-reminder --live
  onceq work accounts.changes --ordered --until-idle 5s -- sh -c 'cat > "$ONCEQ_SEQUENCE.json"'"#;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The queue, which is created if it is missing
    #[arg(value_parser = queue_name)]
    queue: String,
    /// Create or require an ordered queue; it needs a store
    #[arg(long)]
    ordered: bool,
    /// The most commands that run at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=10_000))]
    concurrency: u32,
    /// The most messages held, running or not [default: by the concurrency and the queue]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    in_flight: Option<u32>,
    /// How often a message runs while the command exits 75
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    max_attempts: u32,
    /// The wait before each further attempt [default: doubling from 1s to 5m]
    #[arg(long, value_name = "D", value_parser = duration)]
    retry_delay: Option<Duration>,
    /// How often a message is started while its worker dies
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(3..))]
    delivery_limit: u32,
    /// Run the command again after an unknown outcome; it needs a store
    #[arg(long)]
    idempotent: bool,
    /// Exit once the queue has had nothing ready, in flight or due later for this long
    #[arg(long, value_name = "D", value_parser = duration)]
    until_idle: Option<Duration>,
    /// Kill a command that runs longer, and send its message to review
    #[arg(long, value_name = "D", default_value = "5m", value_parser = deadline)]
    deadline: Duration,
    /// How soon the messages of a dead worker pass to another
    #[arg(long, value_name = "D", default_value = "15s", value_parser = lease)]
    lease: Duration,
    /// How long a message waits for a missing sequence number before it goes to review
    #[arg(long, value_name = "D", default_value = "5m", value_parser = duration)]
    gap_wait: Duration,
    /// Who answers for the queue; each record in review names them
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn deadline(text: &str) -> Result<Duration, String> {
    at_least(text, Duration::from_millis(1))
}

fn lease(text: &str) -> Result<Duration, String> {
    at_least(text, Duration::from_secs(1))
}

fn at_least(text: &str, least: Duration) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|time| *time >= least)
        .ok_or_else(|| format!("it must be at least {least:?}"))
}

impl Args {
    pub(crate) async fn run(self, global: &Global) -> Result<()> {
        global.broker_url()?;
        let has_store = global.store_url().is_some();
        if !has_store && (self.idempotent || self.ordered) {
            return Err(needs_store(if self.ordered { "--ordered" } else { "--idempotent" }));
        }
        program::check(&self.command[0])?;
        global.lasting_bus().await?;
        let store = global.store().await?;
        let queue = global.queue(&self.queue, self.ordered).await?;

        let handler = Arc::new(Handler::new(self.command.clone(), has_store, global.json));
        let handle = {
            let handler = handler.clone();
            move |received| handler.run(received)
        };
        let consumer = self.consumer(&queue);
        let monitor = consumer.monitor();
        let result = match store {
            Some(store) if self.idempotent => {
                self.serve(consumer.store(store).on_idempotent(handle), &handler).await
            }
            Some(store) => self.serve(consumer.store(store).on_external(handle), &handler).await,
            None if queue.is_ordered() => {
                return Err(needs_store(&format!("the ordered queue {:?}", self.queue)));
            }
            None => self.serve(consumer.on(handle), &handler).await,
        };
        self.report(monitor.stats(), global.json).and(result)
    }

    fn consumer(&self, queue: &Queue) -> Consumer {
        let retry = self.retry_delay.map_or_else(Retry::default, |delay| Retry::delays([delay]));
        let consumer = (queue.consumer())
            .concurrency(self.concurrency as usize)
            .max_in_flight(self.in_flight.unwrap_or_else(|| self.usual_in_flight(queue)) as usize)
            .retry(retry.max_attempts(self.max_attempts))
            .delivery_limit(self.delivery_limit)
            .deadline(self.deadline)
            .grace(self.deadline + TIME_TO_RECORD)
            .lease(self.lease)
            .gap_wait(self.gap_wait);
        self.owner.iter().fold(consumer, Consumer::owner)
    }

    /// What one worker holds, no other can take, so it holds only enough to keep its commands busy.
    fn usual_in_flight(&self, queue: &Queue) -> u32 {
        match queue.bus().capabilities().broker {
            _ if !queue.is_ordered() => 2 * self.concurrency + 2,
            // SQS hands out up to ten of a key, and then other keys.
            "sqs" => 10 * self.concurrency,
            // Workers share whole shards, whatever they hold, and other keys lie behind a busy one's run.
            _ => (2 * self.concurrency).max(4096),
        }
    }

    async fn serve<S>(&self, consumer: Consumer<S>, handler: &Handler) -> Result<()> {
        let (mut signals, stop) = (Signals::catch()?, CancellationToken::new());
        let idle = self.until_idle.map(|quiet| consumer.idle(quiet));
        let mut running = pin!(consumer.run_until(async {
            tokio::select! {
                () = stop.cancelled() => {}
                () = handler.broken.cancelled() => {}
                Some(()) = OptionFuture::from(idle) => {}
            }
        }));
        loop {
            tokio::select! {
                result = &mut running => break result.map(drop)?,
                () = signals.next() => {}
            }
            if stop.is_cancelled() {
                bail!("interrupted twice, so the running commands are killed");
            }
            output::note("stopping once the running commands finish; interrupt again to kill them");
            stop.cancel();
        }
        handler.breakage().map_or(Ok(()), |why| Err(anyhow!("{why}; its messages stay in the queue")))
    }

    fn report(&self, stats: Stats, json: bool) -> Result<()> {
        let Stats { applied, duplicates, retries, reviews, .. } = stats;
        if json {
            return output::print_json(&json!({
                "queue": self.queue,
                "applied": applied,
                "duplicates": duplicates,
                "retries": retries,
                "reviews": reviews,
            }));
        }
        // Stdout is the commands' own.
        output::note(format_args!(
            "{applied} applied, {duplicates} suppressed as duplicates, {retries} retried, {reviews} sent to review"
        ));
        Ok(())
    }
}
