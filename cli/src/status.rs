//! `onceq status`: what each queue holds.

use std::time::Duration;

use anyhow::Result;
use humantime::format_duration;
use onceq::QueueStatus;
use serde_json::{Value, json};

use crate::options::{Global, queue_name};
use crate::output;

pub(crate) const HELP: &str = "\
Give the store that the consumers use: with one, retries and records in review are there, not on the broker.
A dash is a figure that cannot be known.

Examples:
  onceq status
  onceq status billing.reminders --json";

const COLUMNS: [&str; 10] = [
    "QUEUE",
    "READY",
    "IN FLIGHT",
    "CONSUMERS",
    "DELAYED",
    "BLOCKED KEYS",
    "REVIEW",
    "OLDEST",
    "OUTBOX",
    "NOTE",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The queue's logical name [default: every queue of the namespace]
    #[arg(value_parser = queue_name)]
    queue: Option<String>,
}

impl Args {
    pub(crate) async fn run(self, global: &Global) -> Result<()> {
        let bus = global.bus().await?;
        let status = global.store().await?.into_iter().fold(bus.status(), onceq::Status::store);
        let queues = match &self.queue {
            Some(name) => vec![status.queue(name).await?],
            None => status.all().await?,
        };
        if global.json {
            return output::print_json(&queues.iter().map(to_json).collect::<Vec<_>>());
        } else if queues.is_empty() {
            return output::print(format_args!("no queue is known in the namespace {:?}", bus.namespace()));
        }
        output::print_table([COLUMNS.map(String::from)].into_iter().chain(queues.iter().map(to_row)))?;
        let Some(retention) = bus.capabilities().retention.map(format_duration) else { return Ok(()) };
        output::print(format_args!(
            "\nThe broker drops a message after {retention}, also from its review queues."
        ))
    }
}

fn to_row(queue: &QueueStatus) -> [String; COLUMNS.len()] {
    let known = |figure: Option<u64>| figure.map_or("-".into(), |figure| figure.to_string());
    let oldest =
        queue.oldest_review.map(|age| format_duration(Duration::from_secs(age.as_secs())).to_string());
    let notes =
        [(queue.ordered, "ordered"), (queue.marked, "marked for removal"), (!queue.exists, "missing")];
    [
        queue.queue.clone(),
        queue.ready.to_string(),
        known(queue.in_flight),
        known(queue.consumers),
        queue.delayed.to_string(),
        queue.blocked_keys.to_string(),
        queue.review.to_string(),
        oldest.unwrap_or("-".into()),
        queue.outbox.to_string(),
        notes.iter().filter(|(holds, _)| *holds).map(|(_, note)| *note).collect::<Vec<_>>().join(", "),
    ]
}

fn to_json(queue: &QueueStatus) -> Value {
    json!({
        "queue": queue.queue,
        "ordered": queue.ordered,
        "exists": queue.exists,
        "marked": queue.marked,
        "ready": queue.ready,
        "inFlight": queue.in_flight,
        "consumers": queue.consumers,
        "delayed": queue.delayed,
        "blockedKeys": queue.blocked_keys,
        "behind": queue.behind,
        "review": queue.review,
        "oldestReviewSeconds": queue.oldest_review.map(|age| age.as_secs()),
        "outbox": queue.outbox,
        "retentionSeconds": queue.retention.map(|limit| limit.as_secs()),
        "stalenessSeconds": queue.staleness.as_secs(),
    })
}
