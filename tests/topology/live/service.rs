//! A service on a real broker and Postgres: a reconciler, consumers, and a publisher that never pauses.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use onceq::backend::CancellationToken;
use onceq::sqlx::{self, AssertSqlSafe};
use onceq::store::Uuid;
use onceq::topology::{Change, Entry, Event, Reconciler, Topology, canary};
use onceq::{Bus, Failure, Postgres, Process, Received, Task, Tx};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::servers::setting;
use crate::support::*;

pub(super) const BOOKS: &str = "books.order.placed";
pub(super) const MAIL: &str = "internal:billing.mail";

pub(super) struct Service {
    url: String,
    pub(super) bus: Bus,
    store: Postgres,
    pub(super) events: Arc<Mutex<Vec<Event>>>,
    /// The number of the next order.
    next: Arc<AtomicU64>,
    confirmed: Arc<Mutex<BTreeSet<u64>>>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Service {
    /// Runs `test` with traffic flowing. Nothing consumes the shipping queue until a test does.
    pub(super) async fn run(url: &str, interval: Duration, test: impl AsyncFnOnce(&Self)) {
        let is_emulated =
            url.contains("endpoint=http://127.0.0.1:") && setting("AWS_EC2_METADATA_DISABLED") == "true";
        assert!(!url.starts_with("sqs") || is_emulated, "SQS must be the emulator on loopback");
        let _ = tracing_subscriber::fmt().with_env_filter("onceq=info").with_test_writer().try_init();
        let name = format!("t{}", &Uuid::new_v4().simple().to_string()[..16]);
        let url = with_option(url, &format!("namespace={name}"));
        let store = with_option(&setting("ONCEQ_POSTGRES_URL"), &format!("schema={name}&connections=5"));
        let (bus, store) = (onceq::connect(&url).await.unwrap(), Postgres::connect(&store).await.unwrap());
        let (events, next, confirmed, tasks, stop) = Default::default();
        let service = Self { url, bus, store, events, next, confirmed, tasks, stop };
        let outcome = AssertUnwindSafe(async {
            service.start(interval).await;
            test(&service).await;
        });
        let outcome = outcome.catch_unwind().await;
        let cleaned = AssertUnwindSafe(service.clean_up()).catch_unwind().await;
        outcome.and(cleaned).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }

    async fn start(&self, interval: Duration) {
        self.sql("CREATE TABLE @handled (queue text, number int8, redelivered bool)").await;
        let entries = [subscriber("billing"), subscriber("books").ordered(), subscriber("shipping")];
        let topology =
            Topology::new(entries.into_iter().chain([Entry::internal("billing", "mail")])).unwrap();
        let events = self.events.clone();
        let reconciler = self.reconciler().declare(topology).interval(interval);
        let reconciler = reconciler.on_event(move |event| events.lock().push(event.clone()));
        self.tasks.spawn(reconciler.run_until(self.stop.clone().cancelled_owned()));
        self.told(Change::Routed, SHIPPING, "").await;

        // It has a connection of its own, so it hears of routes as another process would.
        let publisher = self.connect().await;
        publisher.follow(self.store.clone()).await.unwrap();
        let (next, confirmed, stop) = (self.next.clone(), self.confirmed.clone(), self.stop.clone());
        self.tasks.spawn(async move {
            while !stop.is_cancelled() {
                let number = next.fetch_add(1, SeqCst);
                let order = Order(number).to_message().unwrap().in_sequence((number % 4).to_string(), None);
                if publisher.publish(order).await.is_ok() {
                    confirmed.lock().insert(number);
                }
                tokio::time::sleep(SECOND / 10).await;
            }
            publisher.close().await;
        });
    }

    pub(super) async fn connect(&self) -> Bus {
        onceq::connect(&self.url).await.unwrap()
    }

    pub(super) fn reconciler(&self) -> Reconciler {
        Reconciler::new(&self.bus).store(self.store.clone()).grace(GRACE)
    }

    pub(super) async fn consume(&self, bus: &Bus, name: &'static str) {
        let insert = format!("INSERT INTO {}.handled VALUES ($1, $2, $3)", self.bus.namespace());
        let handler = async move |order: Received<Order>, tx: &mut Tx<Postgres>| -> Result<(), Failure> {
            let insert = sqlx::query(AssertSqlSafe(insert)).bind(name).bind(order.task.0 as i64);
            insert.bind(order.redelivered()).execute(tx.connection()).await?;
            Ok(())
        };
        let consumer = bus.queue(name).await.unwrap().consumer().process(Process::default()).concurrency(2);
        let consumer = consumer.store(self.store.clone()).on_tx(handler);
        self.tasks.spawn(consumer.run_until(self.stop.clone().cancelled_owned()));
    }

    /// `@` stands before the name of a table, and `{}` for the namespace.
    pub(super) async fn sql(&self, sql: &str) -> Vec<u64> {
        let sql = AssertSqlSafe(sql.replace('@', "{}.").replace("{}", self.bus.namespace()));
        let numbers: Vec<i64> = sqlx::query_scalar(sql).fetch_all(self.store.pool()).await.unwrap();
        numbers.into_iter().map(|number| number as u64).collect()
    }

    pub(super) async fn handled(&self, queue: &str) -> BTreeSet<u64> {
        let numbers = self.sql(&format!("SELECT number FROM @handled WHERE queue = '{queue}'")).await;
        let distinct = BTreeSet::from_iter(numbers.iter().copied());
        assert_eq!(distinct.len(), numbers.len(), "{queue} applied an order twice");
        distinct
    }

    pub(super) fn next(&self) -> u64 {
        self.next.load(SeqCst)
    }

    pub(super) fn confirmed(&self, from: u64) -> BTreeSet<u64> {
        self.confirmed.lock().range(from..).copied().collect()
    }

    /// Waits for ten more confirmed orders, and until each queue has handled every one since `from`.
    pub(super) async fn delivers(&self, queues: &[&str], from: u64) {
        let now = self.next();
        until("orders are confirmed", async || self.confirmed(now).len() >= 10).await;
        let confirmed = self.confirmed(from);
        for queue in queues {
            until(&format!("{queue} has them all"), async || {
                self.handled(queue).await.is_superset(&confirmed)
            })
            .await;
        }
    }

    pub(super) async fn told(&self, change: Change, queue: &str, detail: &str) {
        let matches =
            |event: &Event| event.change == change && event.queue == queue && event.detail.contains(detail);
        until(&format!("{queue} is {change:?} {detail}"), async || self.events.lock().iter().any(matches))
            .await;
    }

    async fn clean_up(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let mut queues = vec![canary(self.bus.namespace()).unwrap()];
        for name in [BILLING, BOOKS, SHIPPING, MAIL, "audit.order.placed"] {
            queues.extend(self.bus.verify_only().queue(name).await.map(|queue| queue.address().clone()));
        }
        self.sql("DROP SCHEMA {} CASCADE").await;
        for queue in queues {
            self.bus.backend().delete(&queue).await.unwrap();
        }
        tokio::join!(self.bus.close(), self.store.close());
    }
}

fn with_option(url: &str, option: &str) -> String {
    format!("{url}{}{option}", if url.contains('?') { '&' } else { '?' })
}
