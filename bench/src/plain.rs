//! Queues and topics through the bare clients: the others' set-up, and everyone's check and clean-up.

use std::time::Duration;

use anyhow::{Result, anyhow};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ExchangeKind};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::trial::Broker;

/// onceq's default, for a topic's partitions and for an ordered queue's shards.
pub const PARTITIONS: u16 = 8;
const PATIENCE: Duration = Duration::from_secs(10);

pub fn rabbit_url() -> Result<String> {
    let mut url = Broker::Rabbit.url()?;
    url.set_query(None);
    Ok(url.into())
}

pub async fn channel() -> Result<(Connection, Channel)> {
    let connection = Connection::connect(&rabbit_url()?, Default::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

pub async fn close(connection: Connection) -> Result<()> {
    Ok(connection.close(200, "done".into()).await?)
}

pub fn kafka_server() -> Result<String> {
    Ok(Broker::Kafka.url()?.authority().to_owned())
}

pub fn kafka(settings: &[(&str, &str)]) -> Result<ClientConfig> {
    let mut config: ClientConfig =
        settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    config.set("bootstrap.servers", kafka_server()?);
    Ok(config)
}

fn admin() -> Result<AdminClient<DefaultClientContext>> {
    Ok(kafka(&[])?.create()?)
}

pub async fn create(broker: Broker, queues: &[String]) -> Result<()> {
    if broker == Broker::Rabbit {
        let (connection, channel) = channel().await?;
        let mut quorum = FieldTable::default();
        quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        for queue in queues {
            let name = || queue.as_str().into();
            channel.queue_declare(name(), QueueDeclareOptions::durable(), quorum.clone()).await?;
            // This exchange leaves the routing key free for a sequence key, and goes with its queue.
            let options = ExchangeDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
            channel.exchange_declare(name(), ExchangeKind::Fanout, options, FieldTable::default()).await?;
            channel.queue_bind(name(), name(), "".into(), Default::default(), FieldTable::default()).await?;
        }
        return close(connection).await;
    }
    let admin = admin()?;
    for name in queues {
        let topic = NewTopic::new(name, PARTITIONS.into(), TopicReplication::Fixed(1));
        for result in admin.create_topics([&topic], &AdminOptions::new()).await? {
            result.map_err(|(_, code)| anyhow!("cannot create {name}: {code}"))?;
        }
        // A new partition takes a moment to find its leader.
        until(async || Ok(block_in_place(|| ends(admin.inner(), name)).is_ok())).await?;
    }
    Ok(())
}

/// Polls until `holds` does, and says whether it did in time.
pub async fn until<F: Future<Output = Result<bool>>>(holds: impl Fn() -> F) -> Result<bool> {
    let step = Duration::from_millis(50);
    for _ in 0..PATIENCE.div_duration_f64(step) as u32 {
        if holds().await? {
            return Ok(true);
        }
        sleep(step).await;
    }
    Ok(false)
}

/// The messages that are stored and not acknowledged.
pub async fn backlog(broker: Broker, queues: &[String], group: &str) -> Result<u64> {
    if broker == Broker::Kafka {
        return queues.iter().map(|topic| block_in_place(|| lag(topic, group))).sum();
    }
    let ((connection, channel), mut total) = (channel().await?, 0);
    for queue in queues {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let look = || channel.queue_declare(queue.as_str().into(), passive, FieldTable::default());
        // What a consumer holds is not counted until it has left.
        until(async || Ok(look().await?.consumer_count() == 0)).await?;
        total += u64::from(look().await?.message_count());
    }
    close(connection).await?;
    Ok(total)
}

fn lag(topic: &str, group: &str) -> Result<u64> {
    let consumer: BaseConsumer = kafka(&[("group.id", group)])?.create()?;
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_range(topic, 0, i32::from(PARTITIONS) - 1);
    let committed = consumer.committed_offsets(partitions, PATIENCE)?;
    let offsets = committed.elements().into_iter().map(|partition| match partition.offset() {
        Offset::Offset(offset) => offset,
        _ => 0,
    });
    Ok((ends(consumer.client(), topic)? - offsets.sum::<i64>()) as u64)
}

/// The sum of the partitions' end offsets.
fn ends<C: rdkafka::ClientContext>(client: &rdkafka::client::Client<C>, topic: &str) -> Result<i64> {
    (0..PARTITIONS).map(|partition| Ok(client.fetch_watermarks(topic, partition.into(), PATIENCE)?.1)).sum()
}

/// Whatever is missing is no error.
pub async fn remove(broker: Broker, queues: &[String], group: &str) -> Result<()> {
    if broker == Broker::Rabbit {
        let (connection, channel) = channel().await?;
        for queue in queues {
            channel.queue_delete(queue.as_str().into(), Default::default()).await?;
        }
        return close(connection).await;
    }
    let (admin, topics) = (admin()?, queues.iter().map(String::as_str).collect::<Vec<_>>());
    admin.delete_topics(&topics, &AdminOptions::new()).await?;
    admin.delete_groups(&[group], &AdminOptions::new()).await?;
    Ok(())
}
