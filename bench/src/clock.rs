//! This process's time and memory.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::trial::Sample;

/// A moment, by the wall clock and by the CPU time of all threads.
#[derive(Clone, Copy)]
pub struct Mark {
    pub wall: Instant,
    pub cpu: Duration,
}

impl Mark {
    pub fn now() -> Self {
        let usage = getrusage(UsageWho::RUSAGE_SELF).expect("a process can read its own usage");
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        Self { wall: Instant::now(), cpu: Duration::from_micros(micros as u64) }
    }

    /// The figures for `count` messages between this mark and `end`.
    pub fn until(self, end: Self, count: u64) -> Sample {
        let cpu = (end.cpu - self.cpu).as_secs_f64();
        rate(count, end.wall - self.wall).with("cpu_us", cpu * 1e6 / count as f64)
    }
}

pub fn rate(count: u64, time: Duration) -> Sample {
    Sample::default().with("rate", count as f64 / time.as_secs_f64()).with("seconds", time.as_secs_f64())
}

/// The most that was resident. The figure in `getrusage` would include the parent's.
pub fn peak_mib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
