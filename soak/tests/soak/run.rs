//! One run's queue, schema and worker processes.

use std::process::Stdio;
use std::time::Duration;

use onceq::sqlx::{self, AssertSqlSafe};
use onceq::store::Store;
use onceq::{Message, Postgres, Queue, Record, Select};
use onceq_soak::QUEUE;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

/// No progress for this long is a stall.
const STALL: Duration = Duration::from_secs(90);

pub(crate) struct Run {
    name: String,
    broker_url: String,
    store_url: String,
    queue: Queue,
    store: Postgres,
}

impl Run {
    pub(crate) async fn new(broker: &str, ordered: bool) -> Self {
        let name = format!("soak{}", &uuid::Uuid::new_v4().simple().to_string()[..12]);
        let broker_url = url(&broker.to_uppercase(), &format!("namespace={name}"));
        let store_url = url("POSTGRES", &format!("schema={name}&options=-c%20search_path%3D{name}"));
        let bus = onceq::connect(&broker_url).await.unwrap();
        let queue = if ordered { bus.ordered_queue(QUEUE).await } else { bus.queue(QUEUE).await }.unwrap();
        let store = Postgres::connect(&store_url).await.unwrap();
        let create = "CREATE TABLE effects (position bigserial, account int, number int, attempt int)";
        sqlx::query(create).execute(store.pool()).await.unwrap();
        Self { name, broker_url, store_url, queue, store }
    }

    pub(crate) async fn publish(&self, messages: Vec<Message>) {
        for result in self.queue.publish_all(messages).await {
            result.unwrap();
        }
    }

    pub(crate) fn worker(&self, group_commit: bool) -> Child {
        Command::new(env!("CARGO_BIN_EXE_onceq-soak"))
            .args(group_commit.then_some("--group-commit"))
            .envs([("ONCEQ_BROKER", &self.broker_url), ("ONCEQ_STORE", &self.store_url)])
            .stdin(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap()
    }

    pub(crate) async fn wait_for_effects(&self, wanted: usize) {
        let (mut seen, mut since) = (0, Instant::now());
        while seen < wanted as i64 {
            sleep(Duration::from_millis(100)).await;
            let count = sqlx::query_scalar("SELECT count(*) FROM effects").fetch_one(self.store.pool());
            let count = count.await.unwrap();
            if count > seen {
                (seen, since) = (count, Instant::now());
            }
            assert!(since.elapsed() < STALL, "{} stalled at {seen} of {wanted} effects", self.name);
        }
    }

    /// Waits until nothing is left that could still add a row, and stops the workers.
    pub(crate) async fn finish(&self, workers: impl IntoIterator<Item = Child>) {
        let (backend, address) = (self.queue.bus().backend(), self.queue.address());
        let idle = async {
            loop {
                let counts = backend.count(address).await.unwrap();
                let backlog = self.store.backlog(Some(&address.qualified())).await.unwrap();
                let stored: u64 = backlog.iter().map(|backlog| backlog.waiting + backlog.behind).sum();
                if counts.ready + counts.in_flight.unwrap_or_default() + stored == 0 {
                    return;
                }
                sleep(Duration::from_millis(200)).await;
            }
        };
        timeout(STALL, idle).await.unwrap_or_else(|_| panic!("{} never became idle", self.name));
        for mut worker in workers {
            // Waiting closes its standard input.
            assert!(worker.wait().await.unwrap().success());
        }
    }

    /// Account, number and attempt, in the order of applying.
    pub(crate) async fn effects(&self) -> Vec<(i32, i32, i32)> {
        let select = sqlx::query_as("SELECT account, number, attempt FROM effects ORDER BY position");
        select.fetch_all(self.store.pool()).await.unwrap()
    }

    pub(crate) async fn records(&self) -> Vec<Record> {
        self.queue.review().store(self.store.clone()).list(&Select::all()).await.unwrap()
    }

    /// A failed run leaves its queue and its schema to be looked at.
    pub(crate) async fn clean_up(self) {
        self.queue.bus().backend().delete(self.queue.address()).await.unwrap();
        let drop = AssertSqlSafe(format!("DROP SCHEMA {} CASCADE", self.name));
        sqlx::query(drop).execute(self.store.pool()).await.unwrap();
    }
}

fn url(server: &str, options: &str) -> String {
    let variable = format!("ONCEQ_{server}_URL");
    let url = std::env::var(&variable).unwrap_or_else(|_| panic!("{variable} is not set: run scripts/test"));
    format!("{url}{}{options}", if url.contains('?') { '&' } else { '?' })
}
