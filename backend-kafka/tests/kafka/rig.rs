//! A queue of its own for each test, and plain Kafka clients to play other people's programs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use onceq_core::Message;
use onceq_core::backend::{Address, Backend, Counts, Incoming, Intake, Part, Settlement, Subscription};
use onceq_kafka::Kafka;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::FromClientConfig;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::OwnedMessage;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::time::{sleep, timeout};

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) type Sub = Arc<dyn Subscription>;

pub(crate) fn env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

pub(crate) async fn connect(url: &str) -> onceq_core::Result<Kafka> {
    Kafka::connect(url.parse()?).await
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.expect("it took too long")
}

pub(crate) struct Rig {
    pub(crate) kafka: Kafka,
    pub(crate) queue: Address,
}

impl Rig {
    /// The queue is not created.
    pub(crate) async fn at(url: &str) -> Self {
        let namespace = uuid::Uuid::new_v4().simple().to_string();
        Self { kafka: connect(url).await.unwrap(), queue: Address::new(&namespace, "jobs").unwrap() }
    }

    pub(crate) async fn without_queue(options: &str) -> Self {
        Self::at(&format!("{}?{options}", env("ONCEQ_KAFKA_URL"))).await
    }

    pub(crate) async fn new(options: &str) -> Self {
        Self::without_queue(options).await.created().await
    }

    pub(crate) async fn created(self) -> Self {
        self.kafka.create(&self.queue).await.unwrap();
        self
    }

    pub(crate) fn topic(&self) -> String {
        self.queue.name(Part::Main)
    }

    pub(crate) async fn send(&self, part: Part, messages: impl IntoIterator<Item = Message>) {
        let messages: Vec<_> = messages.into_iter().map(Arc::new).collect();
        for batch in messages.chunks(4096) {
            self.kafka.publish(&self.queue, part, batch).await.into_iter().for_each(Result::unwrap);
        }
    }

    pub(crate) async fn publish(&self, part: Part, numbers: Range<usize>) {
        self.send(part, numbers.map(numbered)).await;
    }

    pub(crate) async fn subscribe(&self, part: Part) -> Sub {
        self.subscribe_with(Intake { part, ..intake() }).await
    }

    pub(crate) async fn subscribe_with(&self, intake: Intake) -> Sub {
        self.kafka.subscribe(&self.queue, &intake).await.unwrap()
    }

    pub(crate) async fn counts(&self) -> Counts {
        self.kafka.count(&self.queue).await.unwrap()
    }

    pub(crate) async fn until(&self, reached: impl Fn(&Counts) -> bool) {
        soon(async {
            while !reached(&self.counts().await) {
                sleep(Duration::from_millis(20)).await;
            }
        })
        .await;
    }

    pub(crate) async fn end(self) {
        self.kafka.delete(&self.queue).await.unwrap();
        self.kafka.close().await;
    }
}

pub(crate) fn intake() -> Intake {
    let lease = Duration::from_secs(20);
    Intake { part: Part::Main, max_messages: 100, max_bytes: 64 << 20, lease, waits_on_broker: false }
}

pub(crate) fn numbered(number: usize) -> Message {
    Message::json("test", "1", number.to_string(), "{}")
}

pub(crate) fn number(delivery: &Incoming) -> usize {
    delivery.message.effect_key.parse().unwrap()
}

/// Each delivery's number and count.
pub(crate) fn counted(deliveries: &[Incoming]) -> BTreeMap<usize, u32> {
    deliveries.iter().map(|delivery| (number(delivery), delivery.delivery_count)).collect()
}

pub(crate) async fn take(sub: &Sub, count: usize) -> Vec<Incoming> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let batch = soon(sub.receive(count - taken.len())).await.unwrap();
        assert!(!batch.is_empty(), "none is left after {}", taken.len());
        taken.extend(batch);
    }
    assert_eq!(taken.len(), count);
    taken
}

pub(crate) async fn settle<'a>(sub: &Sub, how: Settlement, which: impl IntoIterator<Item = &'a Incoming>) {
    let batch: Vec<_> = which.into_iter().map(|delivery| (delivery.tag, how)).collect();
    soon(sub.settle(&batch)).await.unwrap();
}

pub(crate) async fn ack<'a>(sub: &Sub, which: impl IntoIterator<Item = &'a Incoming>) {
    settle(sub, Settlement::Ack, which).await;
}

pub(crate) fn plain<T: FromClientConfig>(settings: &[(&str, &str)]) -> T {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", env("ONCEQ_KAFKA_URL").trim_start_matches("kafka://"));
    config.extend(settings.iter().map(|(name, value)| (name.to_string(), value.to_string())));
    config.create().unwrap()
}

pub(crate) fn admin() -> (AdminClient<DefaultClientContext>, AdminOptions) {
    (plain(&[]), AdminOptions::new().operation_timeout(Some(PATIENCE)))
}

pub(crate) async fn make_topic(name: &str, partitions: i32, config: &[(&str, &str)]) {
    let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
    topic.config.extend(config);
    let (admin, options) = admin();
    admin.create_topics([&topic], &options).await.unwrap().remove(0).unwrap();
}

pub(crate) async fn read_plainly(topic: &str, partitions: i32, count: usize) -> Vec<OwnedMessage> {
    let consumer: StreamConsumer = plain(&[("group.id", topic), ("enable.auto.commit", "false")]);
    let all: TopicPartitionList =
        (0..partitions).map(|index| (topic.into(), index, Offset::Beginning)).collect();
    consumer.assign(&all).unwrap();
    let mut records = Vec::new();
    while records.len() < count {
        records.push(soon(consumer.recv()).await.unwrap().detach());
    }
    records
}
