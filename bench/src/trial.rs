//! What is measured: a contender, a broker, a load, and the method that times them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use crate::contenders::Contender;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Broker {
    Rabbit,
    Kafka,
    Sqs,
    Memory,
}

impl Broker {
    pub fn name(self) -> &'static str {
        ["rabbit", "kafka", "sqs", "memory"][self as usize]
    }

    pub fn url(self) -> Result<Url> {
        match self {
            Self::Memory => Ok("memory://bench".parse()?),
            _ => server(self.name()),
        }
    }
}

/// A server's URL, as `scripts/brokers env` gives it. Load goes nowhere but to this machine.
pub fn server(name: &str) -> Result<Url> {
    let variable = format!("ONCEQ_{}_URL", name.to_uppercase());
    let url: Url = std::env::var(&variable).context(format!("{variable}: run scripts/bench"))?.parse()?;
    let endpoint = url.query_pairs().find(|(name, _)| name == "endpoint");
    let place = endpoint.map_or_else(|| Ok(url.clone()), |(_, endpoint)| endpoint.parse())?;
    let host = Host::parse(place.host_str().unwrap_or_default())?;
    ensure!(matches!(host, Host::Ipv4(ip) if ip.is_loopback()), "{variable} must name 127.0.0.1");
    Ok(url)
}

/// What is done with a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handler {
    /// Nothing but decoding it.
    Empty,
    /// The same, through the pull interface.
    Pull,
    /// A ledger row and one INSERT in Postgres, in a transaction of their own.
    Tx,
    /// The same handler, with group commit.
    Grouped,
    /// The same rows, from a batch handler.
    Batch,
    /// Nothing, between a claim and a mark in Postgres.
    External,
    /// As `Tx`, in SQLite.
    Sqlite,
}

impl Handler {
    pub fn writes_effects(self) -> bool {
        matches!(self, Self::Tx | Self::Grouped | Self::Batch)
    }

    pub fn uses_postgres(self) -> bool {
        self.writes_effects() || self == Self::External
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub handler: Handler,
    pub messages: u64,
    /// The size of each payload.
    pub bytes: usize,
    /// Makes the queue ordered, with the messages dealt to this many keys in turn.
    pub keys: Option<u64>,
    /// This many messages in a hundred fail once, and run again after `retry`.
    pub failing: u64,
    pub retry: Duration,
    /// Whether they fail after their INSERT, so that it must be rolled back.
    pub fails_late: bool,
    /// One message in this many takes this long.
    pub slow: Option<(u64, Duration)>,
    /// How long the first handlers wait before the clock starts, so that every buffer fills.
    pub hold: Duration,
    /// The rows that the ledger starts with.
    pub ledger_rows: u64,
    /// A run that takes longer is cut off.
    pub limit: Duration,
}

impl Load {
    pub const fn new(handler: Handler, messages: u64) -> Self {
        Self {
            handler,
            messages,
            bytes: 256,
            keys: None,
            failing: 0,
            retry: Duration::from_secs(1),
            fails_late: false,
            slow: None,
            hold: Duration::ZERO,
            ledger_rows: 0,
            limit: Duration::from_secs(15),
        }
    }

    pub fn scaled(self, scale: f64) -> Self {
        let scaled = |count: u64| (count as f64 * scale).ceil() as u64;
        Self {
            messages: scaled(self.messages),
            keys: self.keys.map(scaled),
            ledger_rows: scaled(self.ledger_rows),
            limit: self.limit.mul_f64(scale.max(1.0)),
            ..self
        }
    }

    /// The offset moves the failures to other keys on each pass over them.
    pub fn fails(&self, id: u64) -> bool {
        let offset = self.keys.map_or(0, |keys| id / keys * 37);
        (id + offset) % 100 < self.failing
    }
}

/// The three steps of a run. `measure` has a process to itself, so that its time and memory are its own.
#[async_trait]
pub trait Method: Debug + Sync {
    async fn prepare(&self, run: &Run) -> Result<()>;

    async fn measure(&self, run: &'static Run) -> Result<Sample>;

    /// Checks what the measuring process left on the servers.
    async fn verify(&self, _run: &Run, _sample: &Sample) -> Result<()> {
        Ok(())
    }

    /// Whether it needs the contender's publisher.
    fn publishes(&self) -> bool {
        false
    }

    /// Whether it runs the `onceq` program.
    fn needs_program(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub method: &'static dyn Method,
    pub contender: &'static dyn Contender,
    pub broker: Broker,
    pub load: Load,
}

impl Trial {
    /// Workloads that ask for the same trial share its runs.
    pub fn key(&self) -> String {
        format!("{self:?}")
    }
}

/// One run of a trial. Its queues, its schema and its directory all take its name.
pub struct Run {
    pub name: String,
    pub trial: Trial,
}

impl std::ops::Deref for Run {
    type Target = Trial;

    fn deref(&self) -> &Trial {
        &self.trial
    }
}

impl Run {
    /// It lies on the same disk as the servers' data.
    pub fn directory(&self) -> PathBuf {
        std::env::var_os("ONCEQ_CACHE").map_or_else(std::env::temp_dir, PathBuf::from).join(&self.name)
    }
}

/// The figures of one run.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Sample {
    pub figures: BTreeMap<String, f64>,
    /// How many messages were done, if the run reached its time limit.
    pub cut_off_at: Option<u64>,
}

impl Sample {
    pub fn with(mut self, figure: &str, value: f64) -> Self {
        self.figures.insert(figure.to_owned(), value);
        self
    }
}
