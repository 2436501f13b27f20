//! Counts the messages of a run, times it from the first to the last, and notices a stall.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::clock::Mark;
use crate::trial::{Load, Sample};

/// No progress for this long is a stall. Connecting and joining a group may take twice as long.
const STALL: Duration = Duration::from_secs(8);

pub struct Tally {
    pub load: Load,
    /// Tells the consumer to flush its acknowledgements and end.
    pub stop: CancellationToken,
    seen: Vec<AtomicBool>,
    done: AtomicU64,
    /// When each message was done, where that is asked for.
    times: Vec<OnceLock<Instant>>,
    first: OnceLock<Mark>,
    end: OnceLock<Result<Mark, String>>,
    ended: CancellationToken,
}

impl Tally {
    /// It lasts as long as the process, which has only this run.
    pub fn new(load: Load, keeps_times: bool) -> &'static Self {
        Box::leak(Box::new(Self {
            load,
            stop: CancellationToken::new(),
            seen: (0..load.messages).map(|_| AtomicBool::new(false)).collect(),
            done: AtomicU64::new(0),
            times: vec![OnceLock::new(); if keeps_times { load.messages as usize } else { 0 }],
            first: OnceLock::new(),
            end: OnceLock::new(),
            ended: CancellationToken::new(),
        }))
    }

    /// Each handler calls this first. It starts the clock, and takes as long as the load says.
    pub async fn begin(&self, id: u64) {
        if self.first.get().is_none() {
            if !self.load.hold.is_zero() {
                sleep(self.load.hold).await;
            }
            self.first.get_or_init(Mark::now);
        }
        if let Some((_, time)) = self.load.slow.filter(|(every, _)| id.is_multiple_of(*every)) {
            sleep(time).await;
        }
    }

    /// Counts a message as done, once.
    pub fn finish(&self, id: u64) {
        if !self.seen[id as usize].swap(true, Relaxed) {
            if let Some(time) = self.times.get(id as usize) {
                time.get_or_init(Instant::now);
            }
            self.add(1);
        }
    }

    /// Counts messages whose ids are checked in some other way.
    pub fn add(&self, count: u64) {
        if self.done.fetch_add(count, Relaxed) + count >= self.load.messages {
            self.conclude(Ok(Mark::now()));
        }
    }

    /// Fails the run, for code that has no caller to tell.
    pub fn fail(&self, error: impl Into<anyhow::Error>) {
        self.conclude(Err(format!("{:#}", error.into())));
    }

    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn time_of(&self, id: u64) -> Option<Instant> {
        self.times[id as usize].get().copied()
    }

    /// Waits for the last message or the time limit.
    pub async fn sample(&self) -> Result<Sample> {
        let Load { messages, limit, .. } = self.load;
        let (mut done, mut since) = (0, Instant::now());
        loop {
            _ = timeout(Duration::from_millis(250), self.ended.cancelled()).await;
            if self.done() > done {
                (done, since) = (self.done(), Instant::now());
            }
            match (self.first.get(), self.end.get()) {
                (_, Some(Err(error))) => bail!("{error}"),
                (Some(first), Some(Ok(last))) => return Ok(first.until(*last, messages)),
                (Some(first), None) if done > 0 && first.wall.elapsed() > limit => {
                    return Ok(Sample { cut_off_at: Some(done), ..first.until(Mark::now(), done) });
                }
                _ => {
                    let patience = if done == 0 { 2 * STALL } else { STALL };
                    ensure!(since.elapsed() < patience, "stalled at {done} of {messages}");
                }
            }
        }
    }

    fn conclude(&self, end: Result<Mark, String>) {
        self.end.get_or_init(|| end);
        self.ended.cancel();
    }
}
