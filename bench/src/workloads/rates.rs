//! The everyday rates on each broker, through the library and through the command line.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use onceq::Task;
use serde_json::Value;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::Workload;
use super::table::{Consume, LEDGER, Publish, bulk, expect_backlog};
use crate::contenders::onceq::{self as ours, QUEUE};
use crate::job::Job;
use crate::trial::{Broker, Handler, Load, Method, Run, Sample};
use crate::{clock, database};

pub fn all() -> Vec<Workload> {
    let rows = [Broker::Rabbit, Broker::Kafka, Broker::Sqs].into_iter().flat_map(|broker| {
        let ledger = if broker == Broker::Sqs { Load { messages: 6000, ..LEDGER } } else { LEDGER };
        [
            Workload::new("rates-publish", &Publish, broker, bulk(broker)),
            Workload::new("rates-drain", &Consume, broker, bulk(broker)),
            Workload::new("rates-ledger", &Consume, broker, ledger),
            Workload::new("rates-command-publish", &PublishCommand, broker, bulk(broker)),
            Workload::new("rates-command-drain", &WorkCommand, broker, Load::new(Handler::Empty, 4000)),
            Workload::new("rates-command-ledger", &WorkCommand, broker, Load::new(Handler::External, 3000)),
        ]
    });
    rows.map(Workload::once).collect()
}

fn start(run: &Run, arguments: &[&str]) -> Result<Child> {
    let mut command = Command::new(std::env::var_os("ONCEQ_BIN").context("ONCEQ_BIN: run scripts/bench")?);
    command.env("ONCEQ_BROKER", ours::broker_url(run)?).env_remove("ONCEQ_STORE");
    if run.load.handler.uses_postgres() {
        command.env("ONCEQ_STORE", ours::store_url(run)?);
    }
    command.arg("--json").args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    command.spawn().context("cannot start ONCEQ_BIN")
}

async fn report(child: Child) -> Result<Value> {
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "onceq ended with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// `onceq publish` of a file, from the start of the program to its end.
#[derive(Debug)]
pub struct PublishCommand;

#[async_trait]
impl Method for PublishCommand {
    async fn prepare(&self, run: &Run) -> Result<()> {
        std::fs::create_dir(run.directory())?;
        let mut file = BufWriter::new(File::create(run.directory().join("jobs.jsonl"))?);
        for job in (0..run.load.messages).map(|id| Job::new(id, &run.load)) {
            let (key, payload) = (job.effect_key(), String::from_utf8(job.json())?);
            writeln!(file, r#"{{"kind":"job","schema":"1","effectKey":"{key}","payload":{payload}}}"#)?;
        }
        file.flush()?;
        run.contender.create(run).await
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let (file, begun) = (run.directory().join("jobs.jsonl"), Instant::now());
        report(start(run, &["publish", QUEUE, &file.to_string_lossy()])?).await?;
        Ok(clock::rate(run.load.messages, begun.elapsed()))
    }

    async fn verify(&self, run: &Run, _: &Sample) -> Result<()> {
        expect_backlog(run, run.load.messages).await
    }

    fn needs_program(&self) -> bool {
        true
    }
}

/// `onceq work -- true`, from the end of its first command to the end of its last.
#[derive(Debug)]
struct WorkCommand;

#[async_trait]
impl Method for WorkCommand {
    async fn prepare(&self, run: &Run) -> Result<()> {
        Consume.prepare(run).await
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let mut child = start(run, &["work", QUEUE, "--until-idle", "500ms", "--", "true"])?;
        let stat = format!("/proc/{}/stat", child.id().context("onceq ended at once")?);
        let (mut faults, mut changes) = (0, Vec::new());
        while child.try_wait()?.is_none() {
            let now = faults_of_children(&stat)?;
            if std::mem::replace(&mut faults, now) != now {
                changes.push(Instant::now());
            }
            sleep(Duration::from_millis(5)).await;
        }
        let report = report(child).await?;
        ensure!(report["applied"] == run.load.messages, "not all were applied: {report}");
        let (first, last) = changes.first().zip(changes.last()).context("no command was seen to end")?;
        Ok(clock::rate(run.load.messages, (*last - *first).max(Duration::from_millis(5))))
    }

    async fn verify(&self, run: &Run, _: &Sample) -> Result<()> {
        if run.load.handler.uses_postgres() {
            let count = sqlx::query_scalar("SELECT count(*) FROM ledger WHERE token IS NULL");
            let rows: i64 = count.fetch_one(&mut database::connect(run).await?).await?;
            ensure!(rows as u64 == run.load.messages, "the ledger has {rows} applied rows");
        }
        expect_backlog(run, 0).await
    }

    fn needs_program(&self) -> bool {
        true
    }
}

/// `true` leaves no trace but this: its page faults are added to its parent's `cminflt` when it is reaped.
fn faults_of_children(stat: &str) -> Result<u64> {
    let stat = std::fs::read_to_string(stat)?;
    let field = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(8));
    Ok(field.context("no cminflt")?.parse()?)
}
