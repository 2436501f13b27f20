//! `onceq publish`. The [`input`] is cut into objects by [`split`], each becomes a message in [`entry`],
//! and [`send`] publishes them and keeps the [`tally`].

mod entry;
mod input;
mod send;
mod split;
mod tally;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use onceq::{Message, Queue, Timestamp};

use crate::options::{Global, duration, queue_name};
use crate::output;
use crate::signals::Signals;
use input::Input;
pub(crate) use input::decoded;

pub(crate) const HELP: &str = r#"The input is JSON Lines, one object or one array. Each message has these fields:
  kind, effectKey, payload     required
  id, schema, sequenceKey, sequence, headers, correlationId, batchId, traceparent
With no schema, payload.schema is used. A regular file is checked whole before anything is sent.

Examples:
  onceq publish billing.reminders reminders.jsonl
  echo '{"kind": "remind", "effectKey": "invoice-417", "payload": {"invoice": 417}}' |
    onceq publish billing.reminders --delay 2h"#;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The queue, which is created if it is missing
    #[arg(value_parser = queue_name)]
    queue: String,
    /// The messages; stdin if it is absent or -
    file: Option<PathBuf>,
    /// Let no worker start a message until this long after it is published
    #[arg(long, value_name = "D", value_parser = duration, conflicts_with = "at")]
    delay: Option<Duration>,
    /// Let no worker start a message before this time, such as 2030-01-31T09:00:00+01:00
    #[arg(long, value_name = "TIME")]
    at: Option<Timestamp>,
}

impl Args {
    pub(crate) async fn run(self, global: &Global) -> Result<()> {
        let mut signals = Signals::catch()?;
        let prepared = tokio::select! {
            biased;
            () = signals.next() => Err(anyhow!("interrupted")),
            prepared = self.prepare(global) => prepared,
        };
        let (queue, input, progress) = prepared.context("nothing was sent")?;
        let (tally, result) = send::all(&queue, input.read(), &mut signals, &progress).await;
        progress.finish_and_clear();

        if global.json {
            output::print_json(&tally.report(&self.queue))?;
        } else if result.is_ok() {
            let sent = output::count(tally.published(), "message");
            output::print(format_args!("published {sent} to {:?}", self.queue))?;
        }
        result.map_err(|cause| anyhow!("{cause:#}\n{tally}"))
    }

    /// Everything that can fail before the first message goes. A bad file creates no queue.
    async fn prepare(&self, global: &Global) -> Result<(Queue, Input, ProgressBar)> {
        let (backend, delay, at) = (global.lasting_bus().await?.backend().clone(), self.delay, self.at);
        let complete = move |mut message: Message| {
            let now = backend.now();
            (message.time, message.progress.due) = (Some(now), at.or(delay.map(|delay| now + delay)));
            message.validate()?;
            backend.check(&message)?;
            // The delay counts from the sending, which may be a while after this check.
            Ok(delay.into_iter().fold(message, Message::after))
        };
        let input = Input::open(self.file.clone(), complete).await?;
        let progress = input.check().await?.map_or_else(ProgressBar::hidden, ProgressBar::new);
        Ok((global.queue(&self.queue, false).await?, input, progress))
    }
}
