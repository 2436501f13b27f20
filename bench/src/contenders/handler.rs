//! The others' handler, with the ledger that a careful user writes by hand.

use std::collections::HashSet;

use anyhow::Result;
use onceq::Task;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use tokio::sync::Semaphore;

use crate::database;
use crate::job::Job;
use crate::tally::Tally;
use crate::trial::Run;

/// onceq's defaults: the size of the pool, and the transactions that are open at once.
const CONNECTIONS: u32 = 20;
const TRANSACTIONS: usize = 16;

pub struct Handler {
    tally: &'static Tally,
    pool: Option<PgPool>,
    /// The limit is here and not in the libraries, so that each can fetch as far ahead as it likes.
    turns: Semaphore,
}

impl Handler {
    pub async fn new(run: &Run, tally: &'static Tally) -> Result<&'static Self> {
        let mut pool = None;
        if run.load.handler.writes_effects() {
            // The test would cost a round trip for each message.
            let options = PgPoolOptions::new().max_connections(CONNECTIONS).test_before_acquire(false);
            database::warm(pool.insert(options.connect_lazy(&database::url(run)?)?)).await?;
        }
        Ok(Box::leak(Box::new(Self { tally, pool, turns: Semaphore::new(TRANSACTIONS) })))
    }

    /// A failing message waits for its second attempt here, holding no connection: every library's own
    /// retry lets later messages of the key pass.
    pub async fn handle(&self, job: &Job) {
        self.tally.begin(job.id).await;
        if self.tally.load.fails(job.id) {
            tokio::time::sleep(self.tally.load.retry).await;
        }
        // The box keeps the future small where there is no ledger.
        if let Some(pool) = &self.pool
            && let Err(error) = Box::pin(self.apply(pool, job)).await
        {
            return self.tally.fail(error);
        }
        self.tally.finish(job.id);
    }

    /// sqlx prepares each statement once per connection.
    async fn apply(&self, pool: &PgPool, job: &Job) -> Result<()> {
        let _turn = self.turns.acquire().await?;
        let mut tx = pool.begin().await?;
        let claim = sqlx::query("INSERT INTO plain_ledger VALUES ($1) ON CONFLICT DO NOTHING");
        if claim.bind(job.effect_key()).execute(&mut *tx).await?.rows_affected() == 1 {
            database::insert(&mut tx, job).await?;
        }
        Ok(tx.commit().await?)
    }

    /// One statement claims the whole batch, and one writes its effects.
    pub async fn handle_batch(&self, mut jobs: Vec<Job>) -> Result<()> {
        let ids: Vec<_> = jobs.iter().map(|job| job.id).collect();
        self.tally.begin(ids[0]).await;
        if let Some(pool) = &self.pool {
            let mut tx = pool.begin().await?;
            let claim = "INSERT INTO plain_ledger SELECT unnest($1::text[]) ORDER BY 1
                         ON CONFLICT DO NOTHING RETURNING effect_key";
            let keys: Vec<_> = jobs.iter().map(Job::effect_key).collect();
            let claimed = sqlx::query_scalar(claim).bind(&keys).fetch_all(&mut *tx).await?;
            if claimed.len() < jobs.len() {
                let mut claimed: HashSet<String> = claimed.into_iter().collect();
                jobs.retain(|job| claimed.remove(&job.effect_key()));
            }
            database::insert_all(&mut tx, &jobs).await?;
            tx.commit().await?;
        }
        ids.into_iter().for_each(|id| self.tally.finish(id));
        Ok(())
    }
}
