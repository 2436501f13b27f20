//! What the tests share: a task, a way to play another producer, and room of their own on the servers.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use onceq::backend::{Address, Part};
use onceq::sqlx::{self, AssertSqlSafe, PgPool};
use onceq::store::{IntoStore, Uuid};
use onceq::testing::Kit;
use onceq::{Bytes, Consumer, Message, Queue, Received, Record, Task, memory::MemoryStore};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::time::timeout;

/// Far more than any step takes, even on a busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) account: String,
    pub(crate) number: u64,
}

impl Task for Change {
    const KIND: &str = "account.change";
    const SCHEMA: &str = "1";

    fn effect_key(&self) -> String {
        format!("{}:{}", self.account, self.number)
    }

    fn sequence_key(&self) -> Option<String> {
        Some(self.account.clone())
    }

    fn sequence(&self) -> Option<u64> {
        Some(self.number)
    }
}

pub(crate) fn change(number: u64) -> Change {
    Change { account: "north".into(), number }
}

/// A message with no envelope.
pub(crate) fn stranger(content_type: &'static str, body: impl Into<Bytes>) -> Message {
    let mut message = Message::default();
    (message.content_type, message.body) = (content_type.into(), body.into());
    message
}

/// Publishes with none of onceq's checks.
pub(crate) async fn inject(queue: &Queue, messages: impl IntoIterator<Item = Message>) {
    let batch: Vec<_> = messages.into_iter().map(Arc::new).collect();
    let results = queue.bus().backend().publish(queue.address(), Part::Main, &batch).await;
    results.into_iter().for_each(Result::unwrap);
}

/// What an external handler for every kind is given, and what is in review afterwards.
pub(crate) async fn consume(
    kit: &Kit,
    adapt: impl Fn(Consumer<MemoryStore>) -> Consumer<MemoryStore>,
) -> (Vec<Arc<Message>>, Vec<Record>) {
    let seen = Seen::default();
    let outcome = kit.run(|consumer| seen.by(adapt(consumer))).await.unwrap();
    (seen.take(), outcome.records)
}

#[derive(Clone, Default)]
pub(crate) struct Seen(Arc<Mutex<Vec<Arc<Message>>>>);

impl Seen {
    pub(crate) fn by<S: IntoStore>(&self, consumer: Consumer<S>) -> Consumer<S> {
        let seen = self.0.clone();
        consumer.on_external(async move |received: Received<Bytes>| {
            seen.lock().push(received.message);
            Ok(())
        })
    }

    pub(crate) fn take(&self) -> Vec<Arc<Message>> {
        std::mem::take(&mut self.0.lock())
    }
}

pub(crate) fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

pub(crate) fn with_options(url: &str, options: &str) -> String {
    format!("{url}{}{options}", if url.contains('?') { '&' } else { '?' })
}

fn unique_name() -> String {
    format!("adopt{}", &Uuid::new_v4().simple().to_string()[..12])
}

/// A namespace on a broker.
pub(crate) struct Site {
    pub(crate) url: String,
    pub(crate) namespace: String,
}

impl Site {
    pub(crate) fn on(broker: &str) -> Self {
        Self::at(&match broker {
            "memory" => "memory://".into(),
            "kafka" => with_options(&setting("ONCEQ_KAFKA_URL"), "partitions=3"),
            _ => setting(&format!("ONCEQ_{}_URL", broker.to_uppercase())),
        })
    }

    pub(crate) fn at(url: &str) -> Self {
        let namespace = unique_name();
        Self { url: with_options(url, &format!("namespace={namespace}")), namespace }
    }

    pub(crate) async fn remove(self, queues: &[&str]) {
        let bus = onceq::connect(&self.url).await.unwrap();
        for (name, ordered) in queues.iter().flat_map(|name| [(name, false), (name, true)]) {
            let address = Address::new(&self.namespace, name).unwrap().with_order(ordered);
            bus.backend().delete(&address).await.unwrap();
        }
        bus.close().await;
    }
}

/// A fresh schema in Postgres, for onceq's tables and the user's.
pub(crate) struct Schema {
    pub(crate) url: String,
    pub(crate) pool: PgPool,
    name: String,
}

impl Schema {
    pub(crate) async fn new() -> Self {
        let name = unique_name();
        let url = with_options(&setting("ONCEQ_POSTGRES_URL"), &format!("options=-c%20search_path%3D{name}"));
        let pool = PgPool::connect(&url).await.unwrap();
        sqlx::query(AssertSqlSafe(format!("CREATE SCHEMA {name}"))).execute(&pool).await.unwrap();
        Self { url: format!("{url}&schema={name}&connections=5"), pool, name }
    }

    pub(crate) async fn numbers(&self, query: &'static str) -> Vec<i64> {
        sqlx::query_scalar(query).fetch_all(&self.pool).await.unwrap()
    }

    pub(crate) async fn remove(self) {
        let statement = AssertSqlSafe(format!("DROP SCHEMA {} CASCADE", self.name));
        sqlx::query(statement).execute(&self.pool).await.unwrap();
    }
}

/// Runs a program to a good end, and returns the lines that it printed.
pub(crate) async fn lines_of(command: &mut Command) -> Vec<String> {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = timeout(PATIENCE, output).await.expect("the program did not end").unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

/// Makes a test for each broker from an async function that takes the broker's name.
macro_rules! on_each {
    ($test:ident: $($broker:ident),+) => {
        mod $test {
            $(#[tokio::test]
            async fn $broker() {
                super::$test(stringify!($broker)).await
            })+
        }
    };
}
pub(crate) use on_each;
