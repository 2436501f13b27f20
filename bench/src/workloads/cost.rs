//! What onceq costs: calls to SQS, latency, CPU when idle, the engine's own time, and memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use onceq::sqs::Sqs;
use onceq::{Bus, Queue};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use super::table::{Consume, beside_consumer, bulk, expect_backlog};
use super::{Figure, Role, Workload};
use crate::clock::Mark;
use crate::contenders::Raw;
use crate::contenders::onceq::{self as ours, QUEUE};
use crate::job::Job;
use crate::tally::Tally;
use crate::trial::Broker::{Kafka, Memory, Rabbit};
use crate::trial::{Broker, Handler, Load, Method, Run, Sample};

/// Messages that only warm up the connections and the group, before latency is measured.
const WARM_UP: u64 = 10;
const HOLD: Duration = Duration::from_secs(2);

pub const MILLION: Load =
    Load { hold: HOLD, limit: Duration::from_secs(60), ..Load::new(Handler::Empty, 1_000_000) };

pub fn all() -> Vec<Workload> {
    let idle = |name, broker, handler| {
        let workload = Workload::new(name, &Idle, broker, Load::new(handler, 1));
        workload.figure(Figure::cost("cpu_percent", "% of a core")).target("under 1").once()
    };
    let mut rows = vec![
        (Workload::new("sqs-calls", &SqsCalls, Broker::Sqs, bulk(Broker::Sqs)))
            .figure(Figure::cost("calls", "calls/message"))
            .target("at most 0.35")
            .once(),
        Workload::new("engine", &Engine, Memory, bulk(Memory)).target("1,000,000"),
        idle("idle", Broker::Sqs, Handler::Empty),
        idle("idle-ledger", Rabbit, Handler::Tx),
    ];
    for broker in [Rabbit, Kafka] {
        let latency = |name, figure| {
            (Workload::new(name, &Latency, broker, Load::new(Handler::Empty, 400)))
                .with(Role::Other, "raw", |trial| trial.contender = &Raw::Direct)
                .figure(Figure::cost(figure, "ms"))
                .target("within 1 ms")
        };
        let memory = |name, load| {
            Workload::new(name, &Consume, broker, load).figure(Figure::cost("peak_mib", "MiB")).once()
        };
        rows.extend([
            latency("latency-median", "median_ms"),
            latency("latency-p99", "p99_ms"),
            idle("idle", broker, Handler::Empty),
            memory("memory-small", MILLION).target("under 100"),
            memory("memory-large", Load { messages: 1200, bytes: 512 << 10, ..MILLION }).target("bounded"),
        ]);
    }
    rows
}

/// Fills the queue and drains it, both through one connection.
async fn drain(queue: Queue, run: &'static Run) -> Result<Sample> {
    ours::fill(&queue, &run.load).await?;
    let tally = Tally::new(run.load, false);
    beside_consumer(async move { ours::consume(&queue, run, tally).await }, tally, tally.sample()).await
}

/// Draining the memory backend, which lives in the measuring process.
#[derive(Debug)]
struct Engine;

#[async_trait]
impl Method for Engine {
    async fn prepare(&self, _: &Run) -> Result<()> {
        Ok(())
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        drain(ours::open(run).await?, run).await
    }
}

/// Every request for sending, receiving and deleting a backlog.
#[derive(Debug)]
struct SqsCalls;

#[async_trait]
impl Method for SqsCalls {
    async fn prepare(&self, run: &Run) -> Result<()> {
        run.contender.create(run).await
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let sqs = Arc::new(Sqs::connect(run.broker.url()?.as_str().parse()?).await?);
        let queue = Bus::new(sqs.clone(), &run.name)?.queue(QUEUE).await?;
        let before = sqs.requests();
        let (mut sample, mut total) = (drain(queue, run).await?, 0.0);
        ensure!(sample.cut_off_at.is_none(), "it was cut off, so its calls say nothing");
        for (action, count) in sqs.requests() {
            let each = (count - before.get(&action).unwrap_or(&0)) as f64 / run.load.messages as f64;
            (sample, total) = (sample.with(&action, each), total + each);
        }
        Ok(sample.with("calls", total))
    }

    async fn verify(&self, run: &Run, _: &Sample) -> Result<()> {
        expect_backlog(run, 0).await
    }
}

/// From the call of publish to the handler, at 100 messages a second.
#[derive(Debug)]
struct Latency;

#[async_trait]
impl Method for Latency {
    async fn prepare(&self, run: &Run) -> Result<()> {
        run.contender.create(run).await
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let load = Load { messages: WARM_UP + run.load.messages, ..run.load };
        let (tally, publish) = (Tally::new(load, true), run.contender.publisher(run).await?);
        let send = async {
            for id in 0..WARM_UP {
                publish(Job::new(id, &load)).await?;
                while tally.time_of(id).is_none() {
                    sleep(Duration::from_millis(10)).await;
                }
            }
            let (mut pace, mut calls) = (interval(Duration::from_millis(10)), JoinSet::new());
            for id in WARM_UP..load.messages {
                pace.tick().await;
                let call = publish(Job::new(id, &load));
                calls.spawn(async move {
                    let sent = Instant::now();
                    call.await.map(|()| (id, sent))
                });
            }
            calls.join_all().await.into_iter().collect::<Result<Vec<_>>>()
        };
        let watch = async {
            let (sent, _) = tokio::try_join!(send, tally.sample())?;
            let times = sent.into_iter().map(|(id, sent)| Some(tally.time_of(id)? - sent));
            let mut times: Vec<_> = times.collect::<Option<_>>().context("a message never came")?;
            times.sort();
            let at = |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
            Ok(Sample::default().with("median_ms", at(50)).with("p99_ms", at(99)))
        };
        beside_consumer(run.contender.consume(run, tally), tally, watch).await
    }

    fn publishes(&self) -> bool {
        true
    }
}

/// A consumer that has proved itself on one message, and now waits.
#[derive(Debug)]
struct Idle;

#[async_trait]
impl Method for Idle {
    async fn prepare(&self, run: &Run) -> Result<()> {
        Consume.prepare(run).await
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let tally = Tally::new(run.load, false);
        let watch = async {
            tally.sample().await?;
            sleep(Duration::from_secs(1)).await;
            let start = Mark::now();
            sleep(Duration::from_secs(4)).await;
            let share = (Mark::now().cpu - start.cpu).div_duration_f64(start.wall.elapsed());
            Ok(Sample::default().with("cpu_percent", 100.0 * share))
        };
        beside_consumer(run.contender.consume(run, tally), tally, watch).await
    }

    async fn verify(&self, run: &Run, sample: &Sample) -> Result<()> {
        Consume.verify(run, sample).await
    }
}
