//! Who acts in a world: a producer, workers and a relay that are restarted, and an operator.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use onceq_core::backend::Backend;
use onceq_core::store::Store;
use onceq_core::{Discard, Message, Process, Queue, Reason, Record, Relay, Replay, Result, Review, Select};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::broker::connect;
use super::handlers::consume;
use super::history::What;
use super::plan::{Fault, Kind, STORM, Sabotage, Script};
use super::store::Database;
use super::world::{Node, World, body, id, index};

/// Once faults have stopped, everything must finish in this time.
const PATIENCE: Duration = Duration::from_secs(900);
/// The longest freeze, and the longest shutdown after it.
const LAST_WORDS: Duration = Duration::from_secs(90);

pub(super) async fn play(world: &Arc<World>) {
    let (settings, judge) = (&world.plan.settings, world.node(false));
    let queue = connect(&judge).await;
    let mut cast = JoinSet::new();
    for _ in 0..settings.workers {
        cast.spawn(keep_alive(world.clone(), work));
    }
    if settings.stored {
        cast.spawn(keep_alive(world.clone(), relay));
    }
    cast.spawn(operate(world.node(false)));
    let run = async {
        produce(world.node(false)).await;
        while world.is_stormy() || !is_empty(world, &queue).await {
            sleep(Duration::from_secs(1)).await;
        }
    };
    if timeout(STORM + PATIENCE, run).await.is_err() {
        let counts = world.broker.count(queue.address()).await;
        judge.log(
            None,
            What::Broke(format!("it did not finish: {counts:?} {:?}", world.store.backlog(None).await)),
        );
    }
    world.over.cancel();
    if timeout(LAST_WORDS, cast.join_all()).await.is_err() {
        judge.log(None, What::Broke("a worker did not stop".into()));
    }
}

async fn is_empty(world: &World, queue: &Queue) -> bool {
    let counts = world.broker.count(queue.address()).await.unwrap();
    let backlogs = world.store.backlog(None).await.unwrap();
    let stored: u64 =
        backlogs.iter().map(|left| left.waiting + left.behind + left.review + left.outbox).sum();
    stored + counts.ready + counts.in_flight.unwrap() + counts.delayed + counts.isolated + counts.review == 0
}

/// Starts a process again whenever it dies or stops.
async fn keep_alive<F>(world: Arc<World>, main: fn(Arc<Node>) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    while !world.over.is_cancelled() {
        let node = world.node(true);
        let mut process = tokio::spawn(main(node.clone()));
        match node.dead.run_until_cancelled(&mut process).await {
            None => process.abort(),
            Some(Ok(Ok(()))) => node.dead.cancel(),
            Some(failed) => node.log(None, What::Broke(format!("a process ended with {failed:?}"))),
        }
        sleep(world.millis(&[1, 200, 3000])).await;
    }
}

async fn work(node: Arc<Node>) -> Result<()> {
    let shared = Process::default();
    let process =
        || if node.sabotages(Sabotage::SplitTheProcess) { Process::default() } else { shared.clone() };
    let consumers =
        (0..node.world.plan.settings.consumers_per_worker).map(|_| consume(node.clone(), process()));
    join_all(consumers).await.into_iter().try_for_each(|result| result.map(drop))
}

async fn relay(node: Arc<Node>) -> Result<()> {
    let bus = connect(&node).await.bus().clone();
    Relay::new(bus, Database(node.clone())).run_until(node.stop.cancelled()).await
}

/// Publishes in bursts, each message until it is confirmed.
async fn produce(node: Arc<Node>) {
    let (world, queue) = (&node.world, connect(&node).await);
    let mut left = 0..world.plan.messages.len();
    while !left.is_empty() {
        let mut burst: Vec<_> = left.by_ref().take(world.pick(&[1, 3, 10, 30])).collect();
        burst.iter().for_each(|&at| node.log(at, What::Submitted));
        if node.strikes(Fault::Duplicate) {
            burst.push(world.pick(&Vec::from_iter(0..left.start)));
        }
        while !burst.is_empty() {
            let mut results = queue.publish_all(burst.iter().map(|&at| message(world, at))).await.into_iter();
            burst.retain(|_| results.next().unwrap().is_err());
        }
        sleep(world.millis(&[0, 50, 1000, 4000])).await;
    }
    // Late copies, which meet the ledger and the tombstones.
    for at in 0..world.plan.messages.len() {
        if node.strikes(Fault::Duplicate) {
            sleep(world.millis(&[0, 3000])).await;
            let _ = queue.publish(message(world, at)).await;
        }
    }
}

fn message(world: &World, at: usize) -> Message {
    let spec = &world.plan.messages[at];
    let body = if spec.script == Script::Garbled { "{".into() } else { body(at) };
    let mut message = Message::json(Kind::NAMES[spec.kind as usize], "1", format!("e{}", spec.effect), body);
    (message.sequence_key, message.sequence) = (spec.key.map(|key| format!("k{key}")), spec.number);
    message.with_id(id(at)).after(spec.delay)
}

/// Decides records while the workers run. A call that fails is left for the next round.
async fn operate(node: Arc<Node>) {
    let (world, review) = (&node.world, connect(&node).await.review());
    let review = if world.plan.settings.stored { review.store(Database(node.clone())) } else { review };
    while !world.over.is_cancelled() {
        sleep(world.millis(&[20, 500, 2000])).await;
        for record in review.list(&Select::all()).await.unwrap_or_default() {
            if world.chance(0.6) {
                let _ = decide(world, &review, &record).await;
            }
        }
        if world.is_stormy() && world.chance(0.05) {
            let _ = review.replay(&Select::all(), &Replay::default()).await;
        }
    }
}

async fn decide(world: &World, review: &Review, record: &Record) -> Result<()> {
    let (message, select) = (index(&record.message.id), Select::id(&record.message.id));
    let (messages, skip_gap) = (&world.plan.messages, world.chance(0.6));
    if world.plan.settings.stored
        && world.chance(if record.reason == Reason::StaleSequence { 0.8 } else { 0.3 })
    {
        let same_effect = |other: usize| messages[other].effect == messages[message].effect;
        let applied = world
            .history
            .lock()
            .iter()
            .any(|e| e.what == What::Applied && e.message.is_some_and(same_effect));
        return review.discard(&select, &Discard { applied, skip_gap, note: None }).await.map(drop);
    }
    if !world.is_stormy() || world.chance(0.6) {
        world.mended.lock().insert(message);
    }
    let payload = (record.reason == Reason::Undecodable).then(|| body(message));
    review.replay(&select, &Replay { payload, skip_gap, note: None }).await.map(drop)
}
