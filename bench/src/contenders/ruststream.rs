//! ruststream, with its crates for lapin and rdkafka.

use std::num::{NonZeroU16, NonZeroUsize};

use anyhow::Result;
use async_trait::async_trait;
use ruststream::prelude::*;
use ruststream::{Broker as _, OutgoingMessage, Publisher};
use ruststream_lapin::{LapinBroker, LapinPublish, RabbitQuorumQueue};
use ruststream_rdkafka::{Commit, KafkaBroker, KafkaPublish, KafkaTopic, LaneKey, StartOffset};

use super::handler::Handler;
use super::{Contender, Publish, publish_with, raw};
use crate::job::Job;
use crate::plain;
use crate::tally::Tally;
use crate::trial::{self, Broker, Run};

struct Adapter(&'static Handler);

impl Handle<Job> for Adapter {
    async fn handle(&self, job: &Job, (): &(), _: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        self.0.handle(job).await;
        Ok(())
    }
}

#[derive(Debug)]
pub struct Ruststream;

#[async_trait]
impl Contender for Ruststream {
    fn name(&self) -> &'static str {
        "ruststream"
    }

    async fn publisher(&self, run: &'static Run) -> Result<Publish> {
        macro_rules! publish {
            ($broker:expr, $policy:expr) => {{
                let connected = $broker.connect().await?;
                publish_with((connected.publisher($policy), connected), move |client, job| async move {
                    Ok(client.0.publish(OutgoingMessage::new(&run.name, &job.json()), None).await?)
                })
            }};
        }
        Ok(match run.broker {
            // Without `confirms` it would not wait for the broker.
            Broker::Rabbit => {
                publish!(LapinBroker::new(plain::rabbit_url()?), LapinPublish::default().confirms())
            }
            _ => publish!(kafka()?, KafkaPublish::default()),
        })
    }

    async fn consume(&self, run: &'static Run, tally: &'static Tally) -> Result<()> {
        let adapter = Adapter(Handler::new(run, tally).await?);
        let workers = NonZeroUsize::try_from(match (run.broker, run.load.handler) {
            // A lane holds one waiting message, and a full one stops them all. So keys should seldom share.
            _ if run.load.keys.is_some() => 16_384,
            // Its acknowledgement is a local write, so handing over to a worker would only cost.
            (Broker::Kafka, trial::Handler::Empty) => 1,
            // A worker awaits its acknowledgement, so it takes many to overlap them. 16 and 1,024 are slower.
            _ => 256,
        })?;
        macro_rules! serve {
            ($broker:expr, $source:expr) => {{
                let subscriber = subscriber($source, adapter);
                let app = RustStream::new(AppInfo::new("bench", "0")).with_broker($broker, |routes| {
                    if run.load.keys.is_some() {
                        routes.include(subscriber.workers_by_key(workers).build());
                    } else {
                        routes.include(subscriber.workers(workers).build());
                    }
                });
                app.run_until(tally.stop.cancelled()).await?
            }};
        }
        if run.broker == Broker::Rabbit {
            let queue =
                RabbitQuorumQueue::new(&run.name).prefetch(NonZeroU16::try_from(raw::window(&run.load))?);
            serve!(LapinBroker::new(plain::rabbit_url()?), queue);
        } else {
            // Its default commits a message before it is handled, so that a crash would lose it.
            let topic = KafkaTopic::new(&run.name).group(&run.name).commit(Commit::Tracked);
            let topic = topic.start(StartOffset::Earliest).lane_key(LaneKey::RecordKey);
            // In order, short fetches mix the partitions, so that a key comes up again later.
            let fetch = if run.load.keys.is_some() { 64 << 10 } else { 1 << 20 };
            let topic = topic.config("fetch.message.max.bytes", fetch.to_string());
            serve!(kafka()?, topic.config(raw::FETCH.0, raw::FETCH.1));
        }
        Ok(())
    }
}

fn kafka() -> Result<KafkaBroker> {
    let broker =
        KafkaBroker::new([plain::kafka_server()?]).producer_config("linger.ms", raw::LINGER_MS.to_string());
    Ok(raw::DURABLE.into_iter().fold(broker, |broker, (name, value)| broker.producer_config(name, value)))
}
