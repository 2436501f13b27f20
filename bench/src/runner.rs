//! Runs the trials in rounds, each run in a process of its own, and cleans up after each.

use std::collections::HashMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::process::Command;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::database;
use crate::trial::{Run, Sample, Trial};
use crate::workloads::Workload;

/// The last guard against a run that hangs, in multiples of its time limit. It covers the set-up too.
const PATIENCE: u32 = 12;

/// The runs of each trial, by its key. A failure says why.
pub type Results = HashMap<String, Vec<Result<Sample, String>>>;

struct Planned {
    label: String,
    trial: Trial,
    rounds: usize,
}

/// A workload's trials take turns, with those of any that share one of them.
fn plan(workloads: &[Workload]) -> Vec<Vec<Planned>> {
    let mut groups: Vec<Vec<Planned>> = Vec::new();
    for workload in workloads {
        let shared =
            |planned: &Planned| workload.entries.iter().any(|entry| entry.trial.key() == planned.trial.key());
        let at = groups.iter().position(|group| group.iter().any(shared)).unwrap_or(groups.len());
        groups.resize_with(groups.len().max(at + 1), Vec::new);
        for entry in
            workload.entries.iter().filter(|entry| entry.trial.contender.refusal(&entry.trial).is_none())
        {
            if let Some(known) =
                groups.iter_mut().flatten().find(|known| known.trial.key() == entry.trial.key())
            {
                known.rounds = known.rounds.max(workload.rounds);
            } else {
                let label = format!("{} {} {}", workload.name, workload.broker.name(), entry.who);
                groups[at].push(Planned { label, trial: entry.trial, rounds: workload.rounds });
            }
        }
    }
    groups
}

/// After an interrupt it cleans up and returns what it has.
pub async fn run_all(workloads: &[Workload], scale: f64, interrupt: &CancellationToken) -> Results {
    let mut results = Results::new();
    for mut group in plan(workloads) {
        // Otherwise the last group's writes would slow this one's commits.
        _ = Command::new("sync").status().await;
        for round in 0..group.iter().map(|planned| planned.rounds).max().unwrap_or(0) {
            for Planned { label, trial, .. } in group.iter().filter(|planned| round < planned.rounds) {
                let (runs, start) = (results.entry(trial.key()).or_default(), Instant::now());
                if interrupt.is_cancelled() || runs.iter().any(|run| is_hopeless(run, trial)) {
                    continue;
                }
                let result = run_one(*trial, scale, interrupt).await.map_err(|error| format!("{error:#}"));
                let said = result.as_ref().map_or_else(Clone::clone, describe);
                eprintln!("{label}, round {} ({:.1?}): {said}", round + 1, start.elapsed());
                runs.push(result);
            }
            // Nobody always goes first.
            group.reverse();
        }
    }
    results
}

/// A trial that failed, or was cut off before it was half done, is not worth another round.
fn is_hopeless(run: &Result<Sample, String>, trial: &Trial) -> bool {
    run.as_ref().map_or(true, |sample| sample.cut_off_at.is_some_and(|done| done < trial.load.messages / 2))
}

fn describe(sample: &Sample) -> String {
    let figures =
        sample.figures.iter().map(|(name, &value)| format!("{name} {}", crate::report::number(value)));
    figures.chain(sample.cut_off_at.map(|done| format!("cut off at {done}"))).collect::<Vec<_>>().join(", ")
}

async fn run_one(trial: Trial, scale: f64, interrupt: &CancellationToken) -> Result<Sample> {
    let run = Run { name: format!("bench{}", &uuid::Uuid::new_v4().simple().to_string()[..12]), trial };
    let uses_postgres = run.load.handler.uses_postgres();
    let steps = async {
        if uses_postgres {
            database::create(&run).await?;
        }
        run.method.prepare(&run).await.context("cannot set up")?;
        let sample = measure_in_child(&run, scale).await?;
        run.method.verify(&run, &sample).await.context("wrong result")?;
        Ok(sample)
    };
    let result = match interrupt.run_until_cancelled(timeout(PATIENCE * run.load.limit, steps)).await {
        Some(result) => result.unwrap_or_else(|_| Err(anyhow!("stalled, and was killed"))),
        None => Err(anyhow!("interrupted")),
    };
    let clean_up = async {
        _ = std::fs::remove_dir_all(run.directory());
        let tables = if uses_postgres { database::remove(&run).await } else { Ok(()) };
        run.contender.remove(&run).await.and(tables)
    };
    if let Err(error) =
        timeout(Duration::from_secs(60), clean_up).await.unwrap_or_else(|late| Err(late.into()))
    {
        eprintln!("cannot clean up {}: {error:#}", run.name);
    }
    result
}

async fn measure_in_child(run: &Run, scale: f64) -> Result<Sample> {
    // This path leads to the same program even after a rebuild.
    let mut child = Command::new("/proc/self/exe");
    child.args(["--scale", &scale.to_string(), "--measure", &run.name, &run.key()]);
    let output = child.stdout(Stdio::piped()).kill_on_drop(true).spawn()?.wait_with_output().await?;
    ensure!(output.status.success(), "the measuring process ended with {}", output.status);
    serde_json::from_slice::<Result<Sample, String>>(&output.stdout)?.map_err(anyhow::Error::msg)
}

/// The child's side. It ends without waiting for what a contender may have left running.
pub async fn measure(workloads: &[Workload], name: &str, key: &str) -> Result<()> {
    let mut trials = workloads.iter().flat_map(|workload| &workload.entries).map(|entry| entry.trial);
    let trial = trials.find(|trial| trial.key() == key).context("no such trial")?;
    let run = Box::leak(Box::new(Run { name: name.to_owned(), trial }));
    let result = tokio::spawn(trial.method.measure(run)).await?.map_err(|error| format!("{error:#}"));
    println!("{}", serde_json::to_string(&result)?);
    std::process::exit(0)
}
