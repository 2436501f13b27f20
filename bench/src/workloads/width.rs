//! Every other path through onceq, timed alone.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use onceq::store::Store;
use onceq::{Failure, Replay, Select};
use tokio::time::sleep;

use super::rates::PublishCommand;
use super::table::{Consume, expect_backlog};
use super::{Figure, Workload};
use crate::clock::Mark;
use crate::contenders::onceq as ours;
use crate::job::Job;
use crate::trial::Broker::{Kafka, Memory, Rabbit};
use crate::trial::{Handler, Load, Method, Run, Sample};

pub fn all() -> Vec<Workload> {
    let stored = |messages| Load::new(Handler::Tx, messages);
    // The store's own work needs no server for a broker.
    let review = |name, figure| {
        Workload::new(name, &Review, Memory, stored(100_000)).figure(Figure::rate(figure, "records/s")).once()
    };
    let mut rows = vec![
        Workload::new("width-external", &Consume, Rabbit, Load::new(Handler::External, 12_000)).once(),
        Workload::new("width-sqlite", &Consume, Rabbit, Load::new(Handler::Sqlite, 6000)).once(),
        review("width-review-list", "list_rate"),
        review("width-review-replay", "rate"),
        (Workload::new("width-prune", &Prune, Memory, Load { ledger_rows: 1_000_000, ..stored(1_000_000) }))
            .figure(Figure::rate("rate", "rows/s"))
            .once(),
    ];
    for broker in [Rabbit, Kafka] {
        // Each message fails once, so the time includes one wait of a second.
        let retry = Load { failing: 100, ..Load::new(Handler::Empty, 50_000) };
        let lines = Load::new(Handler::Empty, 1_000_000);
        rows.extend([
            Workload::new("width-relay", &Relay, broker, stored(60_000)).once(),
            Workload::new("width-retry", &Consume, broker, retry).once(),
            Workload::new("width-pull", &Consume, broker, Load::new(Handler::Pull, 100_000)).once(),
            Workload::new("width-publish-command", &PublishCommand, broker, lines).once(),
        ]);
    }
    rows
}

/// Empties a full outbox.
#[derive(Debug)]
struct Relay;

#[async_trait]
impl Method for Relay {
    async fn prepare(&self, run: &Run) -> Result<()> {
        const WRITERS: usize = 8;
        let (queue, store) = (ours::open(run).await?, ours::store(run).await?);
        try_join_all((0..WRITERS).map(async |writer| {
            let mut tx = store.pool().begin().await?;
            for id in (writer as u64..run.load.messages).step_by(WRITERS) {
                store.enqueue(&mut tx, queue.outbox_entry(&Job::new(id, &run.load))?).await?;
            }
            anyhow::Ok(tx.commit().await?)
        }))
        .await?;
        tokio::join!(store.close(), queue.bus().close());
        Ok(())
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let (queue, store) = (ours::open(run).await?, ours::store(run).await?);
        let start = Mark::now();
        let relay = onceq::Relay::new(queue.bus().clone(), store.clone()).run_until(std::future::pending());
        tokio::spawn(relay);
        while sqlx::query_scalar("SELECT EXISTS (SELECT FROM outbox)").fetch_one(store.pool()).await? {
            ensure!(start.wall.elapsed() < 4 * run.load.limit, "stalled before the outbox was empty");
            sleep(Duration::from_millis(20)).await;
        }
        Ok(start.until(Mark::now(), run.load.messages))
    }

    async fn verify(&self, run: &Run, _: &Sample) -> Result<()> {
        expect_backlog(run, run.load.messages).await
    }
}

/// Lists the records in a store, and replays them all.
#[derive(Debug)]
struct Review;

#[async_trait]
impl Method for Review {
    async fn prepare(&self, run: &Run) -> Result<()> {
        let (queue, store) = (ours::open(run).await?, ours::store(run).await?);
        ours::fill(&queue, &run.load).await?;
        let fail = async |_: Job| Err(Failure::permanent("it needs a person"));
        queue.consumer().store(store.clone()).on(fail).run_until_idle(Duration::from_millis(200)).await?;
        store.close().await;
        Ok(())
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let (count, all) = (run.load.messages, Select::all());
        let review = onceq::Review::in_store(ours::address(run)?, ours::store(run).await?);
        let start = Instant::now();
        let listed = review.list(&all).await?.len() as u64;
        let (list_rate, start) = (count as f64 / start.elapsed().as_secs_f64(), Mark::now());
        let replayed = review.replay(&all, &Replay::default()).await?.count;
        let sample = start.until(Mark::now(), count).with("list_rate", list_rate);
        let left = review.list(&all).await?.len();
        ensure!(
            [listed, replayed] == [count; 2] && left == 0,
            "{listed} listed, {replayed} replayed, {left} left"
        );
        Ok(sample)
    }
}

/// Deletes a ledger's old rows.
#[derive(Debug)]
struct Prune;

#[async_trait]
impl Method for Prune {
    async fn prepare(&self, run: &Run) -> Result<()> {
        run.contender.create(run).await
    }

    async fn measure(&self, run: &'static Run) -> Result<Sample> {
        let (store, rows) = (ours::store(run).await?, run.load.ledger_rows);
        let start = Mark::now();
        let pruned = store.prune(None, Duration::from_secs(86_400)).await?.ledger;
        let sample = start.until(Mark::now(), rows);
        let left: i64 = sqlx::query_scalar("SELECT count(*) FROM ledger").fetch_one(store.pool()).await?;
        ensure!(pruned == rows && left == 0, "{pruned} of {rows} rows were pruned, and {left} are left");
        Ok(sample)
    }
}
