//! A namespace per test, and the steps that tests share.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use lapin::{Channel, Connection};
use onceq_core::backend::{Address, Backend, Existing, Incoming, Intake, Part, Settlement, Subscription};
use onceq_core::{Message, Result};
use onceq_rabbit::{Management, Rabbit};
use tokio::time::{sleep, timeout};
use url::Url;

pub(crate) fn env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

pub(crate) fn server_url() -> Url {
    env("ONCEQ_RABBIT_URL").parse().unwrap()
}

/// With no options, and so with no Management API.
pub(crate) fn bare_url() -> Url {
    let mut url = server_url();
    url.set_query(None);
    url
}

pub(crate) async fn connect(url: impl AsRef<str>) -> Result<Rabbit> {
    Rabbit::connect(url.as_ref().parse()?).await
}

pub(crate) struct Fixture {
    pub rabbit: Rabbit,
    pub api: Management,
    pub url: String,
    pub namespace: String,
    pub quorum: bool,
}

/// Runs a test in a fresh namespace, and removes what it leaves there even if it fails.
pub(crate) async fn on(profile: &str, test: impl AsyncFn(&Fixture)) {
    let url = format!("{}&profile={profile}", server_url());
    let fixture = Fixture {
        rabbit: connect(&url).await.unwrap(),
        api: Management::new(url.parse().unwrap()).unwrap(),
        namespace: format!("t{}", &uuid::Uuid::new_v4().simple().to_string()[..12]),
        quorum: profile == "quorum",
        url,
    };
    let outcome = AssertUnwindSafe(timeout(Duration::from_secs(240), test(&fixture))).catch_unwind().await;
    fixture.rabbit.close().await;
    for queue in fixture.api.queues().await.unwrap() {
        if queue.name.starts_with(&fixture.namespace) {
            fixture.api.delete_queue(&queue.name).await.unwrap();
        }
    }
    fixture.api.delete_exchange(&fixture.exchange()).await.unwrap();
    outcome.unwrap_or_else(|panic| resume_unwind(panic)).expect("the test hung");
}

pub(crate) async fn on_both(test: impl AsyncFn(&Fixture)) {
    on("quorum", &test).await;
    on("classic", &test).await;
}

impl Fixture {
    pub(crate) fn exchange(&self) -> String {
        format!("{}.queues", self.namespace)
    }

    pub(crate) fn address(&self, name: &str) -> Address {
        Address::new(&self.namespace, name).unwrap()
    }

    pub(crate) async fn queue(&self, ordered: bool) -> Address {
        let queue = self.address("jobs").with_order(ordered);
        self.rabbit.create(&queue).await.unwrap();
        queue
    }

    /// An address in front of a queue that someone else made.
    pub(crate) async fn existing(&self, arguments: serde_json::Value) -> Address {
        let name = format!("{} their/queue é", self.namespace);
        self.api.create_queue(&name, &arguments).await.unwrap();
        let mut queue = self.address("theirs");
        queue.existing = Some(Existing { name, group: None });
        queue
    }

    pub(crate) async fn send(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) {
        let results = self.rabbit.publish(queue, part, batch).await;
        assert_eq!(results.len(), batch.len());
        results.into_iter().for_each(Result::unwrap);
    }

    pub(crate) async fn subscribe(&self, queue: &Address, part: Part) -> Arc<dyn Subscription> {
        self.rabbit.subscribe(queue, &intake(part)).await.unwrap()
    }

    pub(crate) async fn until_ready(&self, queue: &Address, ready: u64) {
        until(async || self.rabbit.count(queue).await.unwrap().ready == ready).await;
    }

    /// Calls the Management API for what onceq's client has no need of.
    pub(crate) async fn call(&self, method: &str, path: &str, body: serde_json::Value) {
        let url = server_url();
        let options: BTreeMap<_, _> = url.query_pairs().collect();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request =
            client.request(method.parse().unwrap(), format!("{}/api/{path}", options["management"]));
        let response = request.basic_auth(url.username(), url.password()).json(&body).send().await.unwrap();
        response.error_for_status().unwrap();
    }
}

/// A channel of another program's.
pub(crate) async fn raw_channel() -> Channel {
    let connection = Connection::connect(bare_url().as_str(), Default::default()).await.unwrap();
    connection.create_channel().await.unwrap()
}

pub(crate) fn intake(part: Part) -> Intake {
    let lease = Duration::from_secs(30);
    Intake { part, max_messages: 500, max_bytes: 64 << 20, lease, waits_on_broker: true }
}

pub(crate) fn message(number: usize) -> Message {
    Message::json("job", "1", format!("effect-{number}"), number.to_string()).with_id(number.to_string())
}

pub(crate) fn messages(count: usize) -> Vec<Arc<Message>> {
    (0..count).map(|number| Arc::new(message(number))).collect()
}

/// Message `n` is number `n / keys` of key `n % keys`.
pub(crate) fn keyed(count: usize, keys: usize) -> Vec<Arc<Message>> {
    let one = |n| message(n).in_sequence(format!("key-{}", n % keys), (n / keys) as u64);
    (0..count).map(one).map(Arc::new).collect()
}

pub(crate) fn numbers(deliveries: &[Incoming]) -> Vec<usize> {
    deliveries.iter().map(|incoming| incoming.message.id.parse().unwrap()).collect()
}

pub(crate) async fn take(subscription: &Arc<dyn Subscription>, count: usize) -> Vec<Incoming> {
    let mut taken = Vec::new();
    while taken.len() < count {
        taken.extend(soon(subscription.receive(count - taken.len())).await.unwrap());
        tokio::task::yield_now().await;
    }
    taken
}

pub(crate) async fn ack(subscription: &Arc<dyn Subscription>, deliveries: &[Incoming]) {
    let batch: Vec<_> = deliveries.iter().map(|incoming| (incoming.tag, Settlement::Ack)).collect();
    subscription.settle(&batch).await.unwrap();
}

pub(crate) async fn soon<T>(work: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(60), work).await.expect("it did not happen within a minute")
}

pub(crate) async fn until(condition: impl AsyncFn() -> bool) {
    soon(async {
        while !condition().await {
            sleep(Duration::from_millis(200)).await;
        }
    })
    .await;
}
