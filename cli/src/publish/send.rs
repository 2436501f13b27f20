//! Publishes the input in batches while it is still being read, and stops at the first failure.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use indicatif::ProgressBar;
use onceq::{Message, Queue};

use super::input::Chunks;
use super::tally::{Fate, Span, Tally};
use crate::output;
use crate::signals::Signals;

/// Batches grow while they are confirmed within this time, so Ctrl-C is answered soon on any broker.
const BATCH_TIME: Duration = Duration::from_millis(500);
const FIRST_BATCH: usize = 64;
const LARGEST_BATCH: usize = 4096;
const BATCH_BYTES: usize = 16 << 20;
/// Enough to keep the publisher busy while the oldest batch waits for its last confirmation.
const OVERLAP: usize = 3;

/// Returns what became of each message, and why it stopped if it did not finish.
pub(super) async fn all(
    queue: &Queue,
    mut chunks: Chunks,
    signals: &mut Signals,
    progress: &ProgressBar,
) -> (Tally, Result<()>) {
    // The library stops a key only within one call, so the next must know how the last one went.
    let overlap = if queue.is_ordered() { 1 } else { OVERLAP };
    let (mut tally, mut waiting, mut size) = (Tally::default(), Waiting::default(), FIRST_BATCH);
    let (mut batches, mut unconfirmed) = (FuturesOrdered::new(), VecDeque::new());
    // A mistake in the input lets the messages before it go. A halt lets nothing more go.
    let (mut input_end, mut halt) = (None, None);
    loop {
        while halt.is_none() && batches.len() < overlap && !waiting.messages.is_empty() {
            let ((spans, messages), started) = (waiting.take(size), Instant::now());
            unconfirmed.extend(spans);
            batches.push_back(async move { (queue.publish_all(messages).await, started.elapsed()) });
        }
        let reading = halt.is_none() && input_end.is_none();
        if !reading && batches.is_empty() {
            break;
        }
        tokio::select! {
            biased;
            () = signals.next() => {
                if halt.is_some() {
                    break;
                }
                halt = Some(anyhow!("interrupted"));
                if !batches.is_empty() {
                    output::note("waiting for the last confirmations; interrupt again to leave them in doubt");
                }
            }
            Some((results, took)) = batches.next() => {
                progress.inc(results.len() as u64);
                size = (if took < BATCH_TIME { size.max(results.len() * 2) } else { size / 2 }).clamp(1, LARGEST_BATCH);
                for (span, result) in unconfirmed.drain(..results.len()).zip(results) {
                    tally.record(span, Fate::of(&result));
                    if let Err(error) = result {
                        halt.get_or_insert_with(|| anyhow!("line {}: {error}", span.first_line));
                    }
                }
            }
            chunk = chunks.recv(), if reading && waiting.messages.len() < size && waiting.bytes < BATCH_BYTES => {
                match chunk {
                    Some(Ok(messages)) => waiting.add(messages),
                    Some(Err(mistake)) => input_end = Some(Err(mistake)),
                    None => input_end = Some(Ok(())),
                }
            }
        }
    }
    unconfirmed.into_iter().for_each(|span| tally.record(span, Fate::MayHaveArrived));
    tally.has_rest = !matches!(input_end, Some(Ok(()))) || !waiting.messages.is_empty();
    (tally, halt.map(Err).or(input_end).unwrap_or(Ok(())))
}

/// Messages that are read and not yet sent.
#[derive(Default)]
struct Waiting {
    messages: VecDeque<(Span, Message)>,
    bytes: usize,
}

impl Waiting {
    fn add(&mut self, messages: Vec<(Span, Message)>) {
        self.bytes += messages.iter().map(|(_, message)| message.footprint()).sum::<usize>();
        self.messages.extend(messages);
    }

    fn take(&mut self, most: usize) -> (Vec<Span>, Vec<Message>) {
        let batch = self.messages.drain(..most.min(self.messages.len()));
        batch.inspect(|(_, message)| self.bytes -= message.footprint()).unzip()
    }
}
