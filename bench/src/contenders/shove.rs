//! shove. Its queues are declared for it, since its own would be classic ones.

use std::sync::OnceLock;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::try_join_all;
use onceq::Task;
use shove::kafka::{KafkaClient, KafkaConfig, KafkaConsumer, KafkaPublisher};
use shove::rabbitmq::{RabbitMqClient, RabbitMqConfig, RabbitMqConsumer, RabbitMqPublisher};
use shove::{
    ConsumerOptions, MessageHandler, MessageMetadata, Outcome, SequenceFailure, SequencedTopic, Topic,
    TopologyBuilder,
};

use super::handler::Handler;
use super::{Contender, Publish, publish_with, raw};
use crate::job::Job;
use crate::plain::{self, PARTITIONS};
use crate::tally::Tally;
use crate::trial::{Broker, Run};

/// A topic is a type, so its name has to be static.
static NAME: OnceLock<&str> = OnceLock::new();

fn topology() -> TopologyBuilder {
    TopologyBuilder::new(*NAME.wait())
}

shove::define_topic!(Jobs, Job, topology().build());
shove::define_sequenced_topic!(
    OrderedJobs,
    Job,
    |job| job.sequence_key().unwrap_or_default(),
    // No message is ever rejected, so it needs no queues for that.
    topology().sequenced(SequenceFailure::Skip).routing_shards(PARTITIONS).allow_message_loss().build()
);

impl<T: Topic<Message = Job>> MessageHandler<T> for Adapter {
    type Context = ();

    async fn handle(&self, job: Job, _: MessageMetadata, (): &()) -> Outcome {
        self.0.handle(&job).await;
        Outcome::Ack
    }
}

struct Adapter(&'static Handler);

#[derive(Debug)]
pub struct Shove;

#[async_trait]
impl Contender for Shove {
    fn name(&self) -> &'static str {
        "shove"
    }

    /// The shards are filled directly, which spares the server the plugin for consistent hashing.
    fn queues(&self, run: &Run) -> Vec<String> {
        match (run.broker, run.load.keys) {
            (Broker::Rabbit, Some(_)) => {
                (0..PARTITIONS).map(|shard| format!("{}-seq-{shard}", run.name)).collect()
            }
            _ => vec![run.name.clone()],
        }
    }

    fn group(&self, run: &Run) -> String {
        format!("{}-{}", run.name, if run.load.keys.is_some() { "fifo" } else { "consumer" })
    }

    async fn publisher(&self, run: &'static Run) -> Result<Publish> {
        NAME.get_or_init(|| &run.name);
        Ok(if run.broker == Broker::Rabbit {
            // Its default of four channels beats one.
            let publisher = RabbitMqPublisher::new(rabbit().await?).await?;
            publish_with(
                publisher,
                |publisher, job| async move { Ok(publisher.publish::<Jobs>(&job).await?) },
            )
        } else {
            let publisher = KafkaPublisher::new(kafka().await?).await?;
            publish_with(
                publisher,
                |publisher, job| async move { Ok(publisher.publish::<Jobs>(&job).await?) },
            )
        })
    }

    async fn consume(&self, run: &'static Run, tally: &'static Tally) -> Result<()> {
        NAME.get_or_init(|| &run.name);
        let (handler, ordered) = (Handler::new(run, tally).await?, run.load.keys.is_some());
        let window = raw::window(&run.load);
        let (consumers, prefetch) = match (run.broker, ordered) {
            // It runs a consumer for each shard by itself, with a lane for each key.
            (Broker::Rabbit, true) => (1, window),
            // A consumer awaits its acknowledgements one by one. From 8 to 32 overlap them equally well.
            (Broker::Rabbit, false) => (16, window / 16),
            // In order a consumer runs one message at a time, so each partition gets its own.
            (_, true) => (PARTITIONS, 1),
            // Eight consumers are slower, as they rebalance. The prefetch only counts handlers here.
            (_, false) => (1, 32),
        };
        if run.broker == Broker::Rabbit {
            let client = rabbit().await?;
            let consume = |_| {
                let (consumer, options) = (RabbitMqConsumer::new(client.clone()), options(prefetch, tally));
                tokio::spawn(async move {
                    match ordered {
                        true => consumer.run_fifo::<OrderedJobs, _>(Adapter(handler), (), options).await,
                        false => consumer.run::<Jobs, _>(Adapter(handler), (), options).await,
                    }
                })
            };
            try_join_all((0..consumers).map(consume)).await?.into_iter().collect::<Result<(), _>>()?;
            client.shutdown().await;
        } else {
            let client = kafka().await?;
            let consume = |_| {
                let (consumer, options) = (KafkaConsumer::new(client.clone()), options(prefetch, tally));
                tokio::spawn(async move {
                    match ordered {
                        true => consumer.run_fifo::<OrderedJobs, _>(Adapter(handler), (), options).await,
                        false => consumer.run::<Jobs, _>(Adapter(handler), (), options).await,
                    }
                })
            };
            try_join_all((0..consumers).map(consume)).await?.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }
}

/// The handler's time limit is off, which saves a timer for each message.
fn options<B: shove::Backend>(prefetch: u16, tally: &Tally) -> ConsumerOptions<B> {
    ConsumerOptions::preset(prefetch).without_handler_timeout().with_shutdown(tally.stop.clone())
}

async fn rabbit() -> Result<RabbitMqClient> {
    Ok(RabbitMqClient::connect(&RabbitMqConfig::new(plain::rabbit_url()?)).await?)
}

/// It always sets `acks=all` and idempotence. It has no setting for fetching.
async fn kafka() -> Result<KafkaClient> {
    Ok(KafkaClient::connect(
        &KafkaConfig::new(plain::kafka_server()?).with_producer_linger_ms(raw::LINGER_MS),
    )
    .await?)
}
