//! One test's connection and namespace.

use std::sync::Arc;
use std::time::Duration;

use onceq_core::backend::{
    Address, Backend, Existing, Incoming, Intake, Part, ServerUrl, Settlement, Subscription,
};
use onceq_core::{Message, Result};
use onceq_sqs::Sqs;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::relay::Relay;

pub(crate) const SECOND: Duration = Duration::from_secs(1);

pub(crate) struct Rig {
    pub(crate) sqs: Sqs,
    pub(crate) relay: Arc<Relay>,
    pub(crate) namespace: String,
}

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

pub(crate) fn emulator() -> String {
    let mut url: ServerUrl = setting("ONCEQ_SQS_URL").parse().unwrap();
    url.take("endpoint").unwrap().expect("ONCEQ_SQS_URL must name an endpoint: these tests are not for AWS")
}

pub(crate) async fn connect(url: &str) -> Result<Sqs> {
    assert!(url.contains("endpoint=") && setting("AWS_EC2_METADATA_DISABLED") == "true");
    Sqs::connect(url.parse()?).await
}

pub(crate) fn url(endpoint: &str) -> String {
    format!("sqs://dummy:dummy-secret@us-east-1?endpoint={endpoint}")
}

impl Rig {
    pub(crate) async fn new() -> Self {
        let relay = Relay::start(emulator()).await;
        let sqs = connect(&url(&relay.endpoint)).await.unwrap();
        Self { sqs, relay, namespace: Uuid::new_v4().simple().to_string() }
    }

    pub(crate) async fn with_queue(ordered: bool) -> (Self, Address) {
        let rig = Self::new().await;
        let queue = rig.address("q").with_order(ordered);
        rig.sqs.create(&queue).await.unwrap();
        (rig, queue)
    }

    pub(crate) fn address(&self, name: &str) -> Address {
        Address::new(&self.namespace, name).unwrap()
    }

    /// An address that stands for someone else's queue, made here with these attributes.
    pub(crate) async fn existing(&self, name: &str, attributes: Value) -> Address {
        let name = format!("{}-{name}", self.namespace);
        self.relay.direct("CreateQueue", json!({"QueueName": name, "Attributes": attributes})).await;
        let mut queue = self.address("attached");
        queue.existing = Some(Existing { name, group: None });
        queue
    }

    /// Calls the emulator about a queue's main part, as another program would.
    pub(crate) async fn behind_our_back(&self, action: &str, queue: &Address, mut request: Value) -> Value {
        let name = json!({"QueueName": self.sqs.physical_names(queue, Part::Main)[0]});
        request["QueueUrl"] = self.relay.direct("GetQueueUrl", name).await["QueueUrl"].take();
        self.relay.direct(action, request).await
    }

    pub(crate) async fn publish(&self, queue: &Address, part: Part, messages: &[Arc<Message>]) {
        self.sqs.publish(queue, part, messages).await.into_iter().for_each(Result::unwrap);
    }

    pub(crate) async fn subscribe(&self, queue: &Address, intake: Intake) -> Arc<dyn Subscription> {
        self.sqs.subscribe(queue, &intake).await.unwrap()
    }

    pub(crate) async fn clean_up(self) {
        self.sqs.close().await;
        let listed = self.relay.direct("ListQueues", json!({"QueueNamePrefix": self.namespace})).await;
        for url in listed["QueueUrls"].as_array().into_iter().flatten() {
            self.relay.direct("DeleteQueue", json!({"QueueUrl": url})).await;
        }
    }
}

/// Its lease is longer than any test waits, so a message that comes back was handed back.
pub(crate) fn intake(part: Part) -> Intake {
    Intake { part, max_messages: 256, max_bytes: 64 << 20, lease: SECOND * 600, waits_on_broker: false }
}

pub(crate) fn leased(seconds: u32) -> Intake {
    Intake { lease: SECOND * seconds, ..intake(Part::Main) }
}

pub(crate) fn message(body: impl Into<Vec<u8>>) -> Message {
    Message::json("kind", "1", "effect", body.into())
}

/// Messages numbered from 0, which take turns among `keys` sequence keys.
pub(crate) fn numbered(count: u64, keys: u64) -> Vec<Arc<Message>> {
    (0..count).map(|n| message(n.to_string()).in_sequence(format!("key {}", n % keys), n).into()).collect()
}

pub(crate) fn numbers(deliveries: &[Incoming]) -> Vec<u64> {
    deliveries.iter().map(|incoming| incoming.message.sequence.unwrap()).collect()
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(SECOND * 60, future).await.expect("waited too long")
}

pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            sleep(SECOND / 20).await;
        }
    })
    .await;
}

pub(crate) async fn take(subscription: &Arc<dyn Subscription>, count: usize) -> Vec<Incoming> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let batch = soon(subscription.receive(count - taken.len())).await.unwrap();
        assert!(!batch.is_empty(), "only {} of {count} came", taken.len());
        taken.extend(batch);
    }
    taken
}

pub(crate) async fn settle(subscription: &Arc<dyn Subscription>, deliveries: &[Incoming], how: Settlement) {
    let batch: Vec<_> = deliveries.iter().map(|incoming| (incoming.tag, how)).collect();
    subscription.settle(&batch).await.unwrap();
}
