//! onceq through its public API. A setting that is not named here has its default.

use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use onceq::backend::{Address, Part};
use onceq::{Bus, Consumer, Failure, Postgres, Pull, Queue, Received, Retry, Sqlite, Tx};
use tokio::time::sleep;

use super::{Contender, Publish, publish_with};
use crate::job::Job;
use crate::tally::Tally;
use crate::trial::{Broker, Handler, Load, Run};
use crate::{database, plain};

pub const QUEUE: &str = "jobs";

#[derive(Debug)]
pub struct Onceq;

pub fn broker_url(run: &Run) -> Result<String> {
    let url = run.broker.url()?;
    Ok(format!("{url}{}namespace={}", if url.query().is_some() { '&' } else { '?' }, run.name))
}

pub fn store_url(run: &Run) -> Result<String> {
    Ok(format!("{}&schema={}", database::url(run)?, run.name))
}

pub fn address(run: &Run) -> Result<Address> {
    Ok(Address::new(&run.name, QUEUE)?.with_order(run.load.keys.is_some()))
}

async fn connect(run: &Run) -> Result<Bus> {
    Ok(onceq::connect(&broker_url(run)?).await?)
}

pub async fn open(run: &Run) -> Result<Queue> {
    let bus = connect(run).await?;
    Ok(if run.load.keys.is_some() { bus.ordered_queue(QUEUE).await } else { bus.queue(QUEUE).await }?)
}

pub async fn store(run: &Run) -> Result<Postgres> {
    let store = Postgres::connect(&store_url(run)?).await?;
    database::warm(store.pool()).await?;
    Ok(store)
}

pub async fn fill(queue: &Queue, load: &Load) -> Result<()> {
    let step = (2 << 20) / load.bytes as u64;
    for start in (0..load.messages).step_by(step as usize) {
        let jobs: Vec<_> = (start..load.messages.min(start + step)).map(|id| Job::new(id, load)).collect();
        queue.publish_all(&jobs).await.into_iter().try_for_each(|sent| sent.map(drop))?;
    }
    Ok(())
}

/// Gives the ledger rows that are a year old. Their keys fall between those of the run, all over the index.
pub async fn fill_ledger(run: &Run) -> Result<()> {
    let Load { messages, ledger_rows: rows, .. } = run.load;
    let insert = format!(
        "INSERT INTO ledger (recorded, queue, effect_key, message_id)
         SELECT now() - interval '1 year', '{}', 'job-' || n::int8 * {messages} / {rows} || '-' || n,
                gen_random_uuid()
         FROM generate_series(0, {rows} - 1) AS n",
        address(run)?.qualified()
    );
    database::execute(run, insert).await?;
    database::execute(run, "VACUUM ANALYZE ledger".into()).await
}

#[async_trait]
impl Contender for Onceq {
    fn name(&self) -> &'static str {
        "onceq"
    }

    async fn publisher(&self, run: &'static Run) -> Result<Publish> {
        Ok(publish_with(
            open(run).await?,
            |queue, job| async move { Ok(queue.publish(&job).await.map(drop)?) },
        ))
    }

    async fn consume(&self, run: &'static Run, tally: &'static Tally) -> Result<()> {
        let queue = open(run).await?;
        consume(&queue, run, tally).await?;
        queue.bus().close().await;
        Ok(())
    }

    async fn create(&self, run: &Run) -> Result<()> {
        if run.load.handler.uses_postgres() {
            Postgres::connect(&store_url(run)?).await?.close().await;
        }
        if run.load.ledger_rows > 0 {
            fill_ledger(run).await?;
        }
        open(run).await?.bus().close().await;
        Ok(())
    }

    async fn fill(&self, run: &Run) -> Result<()> {
        let queue = open(run).await?;
        fill(&queue, &run.load).await?;
        queue.bus().close().await;
        Ok(())
    }

    fn slack(&self, _: &Run) -> u64 {
        0
    }

    async fn backlog(&self, run: &Run) -> Result<u64> {
        let (bus, address) = (connect(run).await?, address(run)?);
        let backlog = if matches!(run.broker, Broker::Rabbit | Broker::Kafka) {
            let queues = bus.backend().physical_names(&address, Part::Main);
            plain::backlog(run.broker, &queues, &queues[0]).await?
        } else {
            let counts = bus.backend().count(&address).await?;
            counts.ready + counts.in_flight.unwrap_or(0)
        };
        bus.close().await;
        Ok(backlog)
    }

    async fn remove(&self, run: &Run) -> Result<()> {
        let bus = connect(run).await?;
        bus.backend().delete(&address(run)?).await?;
        bus.close().await;
        if run.broker == Broker::Rabbit {
            let (connection, channel) = plain::channel().await?;
            channel.exchange_delete(format!("{}.queues", run.name).into(), Default::default()).await?;
            plain::close(connection).await?;
        }
        Ok(())
    }
}

pub async fn consume(queue: &Queue, run: &Run, tally: &'static Tally) -> Result<()> {
    let mut consumer = queue.consumer();
    if run.load.failing > 0 {
        consumer = consumer.retry(Retry::delays([run.load.retry]));
    }
    let insert = async move |job: Received<Job>, tx: &mut Tx<Postgres>| {
        tally.begin(job.task.id).await;
        if !tally.load.fails_late {
            fail_once(&job, tally)?;
        }
        database::insert(tx.connection(), &job.task).await?;
        fail_once(&job, tally)
    };
    match run.load.handler {
        Handler::Empty => {
            let empty = async move |job: Received<Job>| {
                tally.begin(job.task.id).await;
                fail_once(&job, tally).map(|()| tally.finish(job.task.id))
            };
            serve(consumer.on(empty), tally).await
        }
        Handler::Pull => pull(queue, tally).await,
        Handler::Tx => commit(consumer.store(store(run).await?).on_tx(insert), tally).await,
        Handler::Grouped => {
            commit(consumer.store(store(run).await?).group_commit().on_tx(insert), tally).await
        }
        Handler::Batch => {
            let insert_all = async move |jobs: Vec<Job>, tx: &mut Tx<Postgres>| {
                tally.begin(jobs[0].id).await;
                Ok::<_, Failure>(database::insert_all(tx.connection(), &jobs).await?)
            };
            commit(consumer.store(store(run).await?).on_tx_batch(insert_all), tally).await
        }
        Handler::External => {
            let call = async move |job: Job| {
                tally.begin(job.id).await;
                Ok(())
            };
            commit(consumer.store(store(run).await?).on_external(call), tally).await
        }
        Handler::Sqlite => sqlite(consumer, run, tally).await,
    }
}

fn fail_once(job: &Received<Job>, tally: &Tally) -> Result<(), Failure> {
    if job.attempt == 1 && tally.load.fails(job.task.id) { Err(Failure::temporary("once")) } else { Ok(()) }
}

async fn serve<S>(consumer: Consumer<S>, tally: &Tally) -> Result<()> {
    let stats = consumer.run_until(tally.stop.cancelled()).await?;
    let failures = (0..tally.load.messages).filter(|&id| tally.load.fails(id)).count() as u64;
    ensure!(stats.reviews == 0 && stats.retries >= failures, "{failures} retries were due: {stats:?}");
    Ok(())
}

/// A handler returns before its commit, so here a message is done when the consumer counts it as applied.
async fn commit<S>(consumer: Consumer<S>, tally: &'static Tally) -> Result<()> {
    let monitor = consumer.monitor();
    tokio::spawn(async move {
        while tally.done() < tally.load.messages {
            sleep(Duration::from_millis(5)).await;
            tally.add(monitor.stats().applied - tally.done());
        }
    });
    serve(consumer, tally).await
}

async fn pull(queue: &Queue, tally: &Tally) -> Result<()> {
    let receiver = queue.receiver(Pull::default()).await?;
    while let Some(deliveries) = tally.stop.run_until_cancelled(receiver.receive_batch(usize::MAX)).await {
        try_join_all(deliveries?.into_iter().map(async |delivery| {
            let job: Job = delivery.task()?;
            tally.begin(job.id).await;
            delivery.ack().await.map(|()| tally.finish(job.id))
        }))
        .await?;
    }
    Ok(receiver.close().await?)
}

async fn sqlite(consumer: Consumer, run: &Run, tally: &'static Tally) -> Result<()> {
    std::fs::create_dir(run.directory())?;
    let store = Sqlite::connect(&format!("sqlite://{}/store.db", run.directory().display())).await?;
    sqlx::query("CREATE TABLE effects (id integer, account integer)").execute(store.pool()).await?;
    let insert = async move |job: Job, tx: &mut Tx<Sqlite>| {
        tally.begin(job.id).await;
        let (id, account) = database::columns(&job);
        sqlx::query(database::INSERT).bind(id).bind(account).execute(tx.connection()).await?;
        Ok::<_, Failure>(())
    };
    commit(consumer.store(store.clone()).on_tx(insert), tally).await?;
    let count = sqlx::query_as("SELECT count(*), count(DISTINCT id) FROM effects");
    let (rows, distinct): (u64, u64) = count.fetch_one(store.pool()).await?;
    ensure!([rows, distinct] == [run.load.messages; 2], "{rows} effects, of which {distinct} differ");
    Ok(())
}
