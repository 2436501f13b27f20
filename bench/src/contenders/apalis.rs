//! apalis with apalis-amqp, which only consumes here.

use std::future::poll_fn;

use anyhow::{Result, bail};
use apalis::prelude::*;
use apalis_amqp::{AmqpBackend, AmqpTask, Config};
use async_trait::async_trait;
use futures_util::SinkExt;
use futures_util::future::try_join_all;

use super::handler::Handler;
use super::{Contender, Publish, raw};
use crate::job::Job;
use crate::plain;
use crate::tally::Tally;
use crate::trial::{Broker, Run, Trial};

/// A worker runs all its handlers in one task, so it takes several to use the cores. 1 and 16 are slower.
const WORKERS: u16 = 4;
const NO_CONFIRMS: &str = "apalis-amqp publishes without confirms";

#[derive(Debug)]
pub struct Apalis;

#[async_trait]
impl Contender for Apalis {
    fn name(&self) -> &'static str {
        "apalis"
    }

    fn refusal(&self, trial: &Trial) -> Option<&'static str> {
        if trial.broker != Broker::Rabbit {
            Some("apalis-amqp is for RabbitMQ only")
        } else if trial.method.publishes() {
            Some(NO_CONFIRMS)
        } else {
            trial.load.keys.map(|_| "apalis has no order by key")
        }
    }

    async fn publisher(&self, _: &'static Run) -> Result<Publish> {
        bail!(NO_CONFIRMS)
    }

    /// It has no layers, so no tracing and no retry, and the prefetch is its only limit.
    async fn consume(&self, run: &'static Run, tally: &'static Tally) -> Result<()> {
        let (handler, mut workers) = (Handler::new(run, tally).await?, Vec::new());
        for number in 0..WORKERS {
            let prefetch = raw::window(&run.load) / WORKERS;
            let config = Config::default().queue(run.name.as_str()).quorum(true).prefetch_count(prefetch);
            let mut backend = AmqpBackend::<Job>::new_from_addr(plain::rabbit_url()?)?.with_config(config);
            // This opens the channel. A worker that opens it by itself panics.
            poll_fn(|context| SinkExt::<AmqpTask>::poll_ready_unpin(&mut backend, context)).await?;
            let handle = move |job: Job| async move { handler.handle(&job).await };
            let worker = WorkerBuilder::new(format!("worker-{number}")).backend(backend).build(handle);
            workers.push(tokio::spawn(worker.run_until(async {
                tally.stop.cancelled().await;
                Ok::<_, WorkerError>(())
            })));
        }
        Ok(try_join_all(workers).await?.into_iter().collect::<Result<(), _>>()?)
    }
}
