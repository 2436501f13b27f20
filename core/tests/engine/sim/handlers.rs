//! A consumer with a handler of every kind, each of which acts out its message's script.

use std::future::pending;
use std::sync::Arc;

use onceq_core::{
    Consumer, Error, ErrorKind, Failure, Message, Monitor, Process, Received, Result, Retry, Stats, Task, Tx,
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::broker::{ECHO, connect};
use super::history::{Start, What};
use super::plan::{DEADLINE, Fault, GAP_WAIT, Kind, LEASE, Script};
use super::store::Database;
use super::world::{Node, body, id};

/// A message's index, for the handler of one [`Kind`].
#[derive(Serialize, Deserialize)]
struct Cue<const KIND: usize>(usize);

impl<const KIND: usize> Task for Cue<KIND> {
    const KIND: &str = Kind::NAMES[KIND];
    const SCHEMA: &str = "1";

    fn effect_key(&self) -> String {
        id(self.0)
    }
}

type In<const KIND: usize> = Received<Cue<KIND>>;

pub(super) async fn consume(node: Arc<Node>, process: Process) -> Result<Stats> {
    let settings = &node.world.plan.settings;
    let consumer = connect(&node).await.consumer().process(process);
    let consumer = consumer
        .concurrency(settings.concurrency)
        .max_in_flight(settings.window)
        .batch_size(settings.batch_size)
        .retry(Retry::delays(settings.retry_waits.clone()))
        .delivery_limit(settings.delivery_limit)
        .deadline(DEADLINE)
        .lease(LEASE)
        .gap_wait(GAP_WAIT)
        .grace(settings.grace);
    let actor = Actor { node: node.clone(), consumer: node.world.next_number(), monitor: consumer.monitor() };
    let consumer = if settings.ordered { consumer } else { with_plain(consumer, &actor) };
    let stop = node.stop.cancelled();
    if !settings.stored {
        return consumer.run_until(stop).await;
    }
    let consumer = with_stored(consumer.store(Database(node.clone())), &actor);
    if settings.group_commit { consumer.group_commit() } else { consumer }.run_until(stop).await
}

fn with_plain(consumer: Consumer, actor: &Actor) -> Consumer {
    let [single, batch] = std::array::repeat(actor.clone());
    consumer
        .on(async move |one: In<{ Kind::Plain as usize }>| single.call(&[one], None).await?.remove(0))
        .on_batch(async move |many: Vec<In<{ Kind::Batch as usize }>>| batch.call(&many, None).await)
}

fn with_stored(consumer: Consumer<Database>, actor: &Actor) -> Consumer<Database> {
    let [single, batch, external, idempotent] = std::array::repeat(actor.clone());
    consumer
        .on_tx(async move |one: In<{ Kind::Tx as usize }>, tx: &mut Tx<Database>| {
            single.call(&[one], Some(tx)).await?.remove(0)
        })
        .on_tx_batch(async move |many: Vec<In<{ Kind::TxBatch as usize }>>, tx: &mut Tx<Database>| {
            batch.call(&many, Some(tx)).await
        })
        .on_external(async move |one: In<{ Kind::External as usize }>| {
            external.call(&[one], None).await?.remove(0)
        })
        .on_idempotent(async move |one: In<{ Kind::Idempotent as usize }>| {
            idempotent.call(&[one], None).await?.remove(0)
        })
}

#[derive(Clone)]
struct Actor {
    node: Arc<Node>,
    consumer: usize,
    monitor: Monitor,
}

/// Logs the end of a call, even one that panics or is cancelled.
struct Running<'a>(&'a Node, usize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.log(None, What::Ended { call: self.1 });
    }
}

impl Actor {
    async fn call<const KIND: usize>(
        &self,
        inputs: &[In<KIND>],
        mut tx: Option<&mut Tx<Database>>,
    ) -> Result<Vec<Result<(), Failure>>, Failure> {
        let Self { node, consumer, monitor } = self;
        if node.dead.is_cancelled() {
            return pending().await;
        }
        let (call, in_flight) = (node.world.next_number(), monitor.stats().in_flight as usize);
        let _running = Running(node, call);
        for Received { task, message, attempt, delivery_count, .. } in inputs {
            let suspect = message.progress.starts >= 2 || *delivery_count > 2;
            node.log(
                task.0,
                What::Started(Start { call, consumer: *consumer, attempt: *attempt, suspect, in_flight }),
            );
        }
        if node.world.chance(0.5) && tx.as_mut().is_some_and(|tx| tx.connection().spoilt) {
            return Err("an earlier member of the group spoilt the transaction".into());
        }
        let mut results = Vec::new();
        for input in inputs {
            match self.act(input.task.0, input.attempt, tx.as_deref_mut()).await {
                // A batch handler may blame the one message, or give up on them all.
                Err(failure) if node.world.chance(0.3) => return Err(failure),
                result => results.push(result),
            }
        }
        Ok(results)
    }

    async fn act(
        &self,
        message: usize,
        attempt: u32,
        mut tx: Option<&mut Tx<Database>>,
    ) -> Result<(), Failure> {
        let (node, world) = (&self.node, &self.node.world);
        let script = if world.mended.lock().contains(&message) {
            Script::Works
        } else {
            world.plan.messages[message].script
        };
        if script == Script::Dawdles {
            sleep(LEASE + LEASE / 4).await;
        }
        node.step().await;
        if node.strikes(Fault::HandlerOutage) {
            return Err(Failure::outage("away"));
        }
        // What a handler wrote before it failed must not commit.
        let early = match script {
            Script::Unsure => world.chance(0.5),
            _ => tx.is_some() && world.chance(0.5),
        };
        if early {
            self.apply(message, tx.as_deref_mut())?;
        }
        if let Some(tx) = tx.as_deref_mut().filter(|_| node.strikes(Fault::Deadlock)) {
            tx.connection();
            return Err(Error::new(ErrorKind::Contended, "a deadlock").into());
        }
        let failure = match script {
            Script::Flaky(failures) if attempt <= failures => Failure::temporary("busy"),
            Script::Unsure => Failure::unknown("timed out"),
            Script::Fails => return Err("no".into()),
            Script::Spoils => return tx.map(|tx| tx.connection().spoilt = true).ok_or("no".into()),
            Script::Panics => std::panic::resume_unwind(Box::new("a panic that prints nothing")),
            Script::Hangs => pending().await,
            Script::Kills => {
                node.log(message, What::Killed);
                node.dead.cancel();
                pending().await
            }
            _ => {
                if !early {
                    self.apply(message, tx)?;
                }
                node.step().await;
                return Ok(());
            }
        };
        node.log(message, What::Stumbled { attempt });
        Err(failure)
    }

    fn apply(&self, message: usize, tx: Option<&mut Tx<Database>>) -> Result<()> {
        let Some(tx) = tx else {
            self.node.log(message, What::Applied);
            return Ok(());
        };
        tx.connection().applied.push(message);
        let key = format!("{:?}", self.node.world.plan.messages[message].key);
        let echo = Message::json("echo", "1", id(message), body(message)).with_id(id(message));
        tx.publish(ECHO, echo.in_sequence(key, None)).map(drop)
    }
}
