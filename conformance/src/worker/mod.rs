//! A worker: the real engine, with a handler and wrappers that report each step to the suite and wait
//! for its cue. It is the same code in a thread and in a process of its own.

mod handler;
mod host;
mod line;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use onceq::backend::Backend;
use onceq::store::Store;
use onceq::{Bus, Consumer, Health, Monitor, Process, Retry, Stats};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

pub(crate) use handler::{Errand, FOLLOW_UPS, Handler};
pub(crate) use host::{Host, Signal, can_spawn};
pub use host::{serve_worker, serve_worker_with};
pub(crate) use line::{Cue, Order, Report};

use crate::Connector;
use crate::history::{Event, Step};
use line::Line;

pub(crate) const OWNER: &str = "the conformance suite";

/// What a scenario chooses of a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Role {
    pub queue: String,
    pub handler: Handler,
    pub concurrency: usize,
    pub max_in_flight: usize,
    pub max_bytes: usize,
    /// One more attempt after each of these waits.
    pub retry: Vec<Duration>,
    pub delivery_limit: u32,
    pub lease: Duration,
    pub deadline: Duration,
    pub grace: Duration,
    pub gap_wait: Duration,
    pub first_sequence: u64,
}

/// All that a worker is told. It holds passwords, so it travels by pipe and is never printed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Brief {
    pub broker: String,
    pub store: Option<String>,
    pub namespace: String,
    pub role: Role,
}

/// What only a worker in the suite's own process can be given.
#[derive(Clone)]
pub(crate) struct Kit {
    pub connector: Arc<dyn Connector>,
    pub wrap_store: Arc<WrapStore>,
}

type WrapStore = dyn Fn(Arc<dyn Store>) -> Arc<dyn Store> + Send + Sync;

impl Kit {
    pub(crate) fn new(connector: impl Connector) -> Self {
        Self { connector: Arc::new(connector), wrap_store: Arc::new(|store| store) }
    }
}

async fn serve(brief: Brief, kit: Kit, orders: UnboundedReceiver<Order>, reports: UnboundedSender<Report>) {
    let line = Line::open(orders, reports);
    let ended = async {
        let backend = kit.connector.connect(brief.broker.parse()?).await?;
        let stats = consume(&brief, &kit, backend.clone(), &line).await;
        backend.close().await;
        stats
    };
    line.end(ended.await.map(|stats| stats.duplicates_with_new_id).map_err(|error| error.to_string()));
}

async fn consume(brief: &Brief, kit: &Kit, backend: Arc<dyn Backend>, line: &Line) -> onceq::Result<Stats> {
    let role = &brief.role;
    let bus = Bus::new(Arc::new(watch::backend(backend, line)), &brief.namespace)?;
    let consumer = (bus.queue(&role.queue).await?.consumer())
        .process(Process::default())
        .owner(OWNER)
        .concurrency(role.concurrency)
        .max_in_flight(role.max_in_flight)
        .max_bytes(role.max_bytes)
        .retry(Retry::delays(role.retry.clone()))
        .delivery_limit(role.delivery_limit)
        .lease(role.lease)
        .deadline(role.deadline)
        .grace(role.grace)
        .gap_wait(role.gap_wait)
        .first_sequence(role.first_sequence);
    let Some(url) = &brief.store else { return run(handler::plain(consumer, role, line), line).await };
    let store = watch::store((kit.wrap_store)(onceq::connect_store(url).await?), line);
    run(handler::with_store(consumer.store(store), role, line), line).await
}

async fn run<S>(consumer: Consumer<S>, line: &Line) -> onceq::Result<Stats> {
    let health = report_health(consumer.monitor(), line);
    consumer.run_until(async { _ = line.stop.run_until_cancelled(health).await }).await
}

async fn report_health(monitor: Monitor, line: &Line) {
    let mut last = monitor.health();
    loop {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let health = monitor.health();
        match &health {
            same if *same == last => {}
            Health::Healthy => line.mention(Event::new("", "", Step::Healthy, "")),
            Health::Unhealthy(why) => line.mention(Event::new("", "", Step::Unhealthy, why)),
        }
        last = health;
    }
}
