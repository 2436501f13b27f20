//! Measures onceq side by side with hand-written clients and other libraries. Run it as `scripts/bench`.
//!
//! A [`workloads`] row names some [`trial`]s, in each of which one of the [`contenders`] meets a load. The
//! [`runner`] repeats them in turn, and the [`report`] compares their medians.

mod chart;
mod clock;
mod contenders;
mod database;
mod job;
mod plain;
mod report;
mod runner;
mod tally;
mod trial;
mod workloads;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use crate::report::Row;
use crate::trial::Broker;
use crate::workloads::Workload;

/// Measures onceq side by side with hand-written clients and other libraries
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Args {
    /// Print a list of rows as JSON, not as a Markdown table
    #[arg(long)]
    json: bool,
    /// Run the workloads whose names begin with this, or else contain it [default: the main table]
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Run every workload
    #[arg(long, conflicts_with_all = ["only", "rest"])]
    all: bool,
    /// Run every workload but those of the main table
    #[arg(long, conflicts_with = "only")]
    rest: bool,
    /// Run on this broker only
    #[arg(long, value_name = "NAME")]
    broker: Vec<Broker>,
    /// Run only the contenders whose names begin with this: onceq, raw, shove, ruststream or apalis
    #[arg(long, value_name = "NAME")]
    who: Vec<String>,
    /// Take the median of this many runs [default: 3, or 1 for a long workload outside the main table]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// Multiply the numbers of messages, keys and rows by this
    #[arg(long, value_name = "F", default_value_t = 1.0)]
    scale: f64,
    /// Write the ratios as an SVG chart
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Print the servers that these workloads need, and `program` if they need ONCEQ_BIN
    #[arg(long, hide = true)]
    needs: bool,
    /// Be the measuring process of the run with this name and trial
    #[arg(long, hide = true, num_args = 2)]
    measure: Vec<String>,
}

impl Args {
    fn select(&self, mut workloads: Vec<Workload>) -> Result<Vec<Workload>> {
        let names: Vec<_> = workloads.iter().map(|workload| workload.name).collect();
        let mut chosen = BTreeSet::<&str>::new();
        for text in &self.only {
            let begins = names.iter().any(|name| name.starts_with(text));
            let fits = |name: &&str| if begins { name.starts_with(text) } else { name.contains(text) };
            ensure!(names.iter().any(fits), "{text:?} is in none of {:?}", BTreeSet::from_iter(&names));
            chosen.extend(names.iter().copied().filter(fits));
        }
        workloads.retain_mut(|workload| {
            workload.rounds = self.rounds.map_or(workload.rounds, usize::from);
            let is_wanted =
                |who: &str| self.who.is_empty() || self.who.iter().any(|name| who.starts_with(name));
            workload.entries.retain(|entry| is_wanted(entry.who));
            let by_default = self.all || workload.main != self.rest;
            (if self.only.is_empty() { by_default } else { chosen.contains(workload.name) })
                && (self.broker.is_empty() || self.broker.contains(&workload.broker))
                && !workload.entries.is_empty()
        });
        ensure!(!workloads.is_empty(), "no workload has such a broker and contender");
        Ok(workloads)
    }
}

fn needs(workloads: &[Workload]) -> BTreeSet<&'static str> {
    let trials = workloads.iter().flat_map(|workload| &workload.entries).map(|entry| entry.trial);
    let needs = trials.flat_map(|trial| {
        [
            (trial.broker != Broker::Memory).then_some(trial.broker.name()),
            trial.load.handler.uses_postgres().then_some("postgres"),
            trial.method.needs_program().then_some("program"),
        ]
    });
    needs.flatten().collect()
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(args.scale > 0.0 && args.scale <= 100.0, "--scale must be above 0 and at most 100");
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "onceq=error".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    // The contenders bring two providers between them, so rustls cannot choose.
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();

    let workloads = workloads::all(args.scale);
    if let [name, trial] = &args.measure[..] {
        return runner::measure(&workloads, name, trial).await;
    }
    let workloads = args.select(workloads)?;
    if args.needs {
        needs(&workloads).iter().for_each(|need| println!("{need}"));
        return Ok(());
    }

    let interrupt = CancellationToken::new();
    let on_signal = interrupt.clone().drop_guard();
    tokio::spawn(async move {
        onceq::shutdown_signal().await;
        drop(on_signal);
    });
    let results = runner::run_all(&workloads, args.scale, &interrupt).await;
    let rows: Vec<_> = workloads.iter().map(|workload| Row::new(workload, &results)).collect();
    println!("{}", if args.json { serde_json::to_string_pretty(&rows)? } else { report::markdown(&rows) });
    if let Some(file) = &args.chart {
        std::fs::write(file, chart::svg(&rows))?;
    }
    ensure!(!interrupt.is_cancelled(), "interrupted");
    ensure!(!rows.iter().any(Row::has_fault), "a run of onceq failed");
    Ok(())
}
