//! Sends batches through one idempotent producer, and replaces it when it can no longer be trusted.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use onceq_core::backend::{Address, Part};
use onceq_core::{ErrorKind, Message, Result};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::client::{Detached, Secrets, closed, code_of, failed, kind_of};
use crate::cluster::{Cluster, Topic};
use crate::{native, record};

/// How long a topic's partitions and leaders are taken as known.
const ROUTE_LASTS: Duration = Duration::from_secs(30);
/// Each partition costs a request, so messages without a key are spread in runs at least this long.
const MIN_RUN: usize = 16;

pub(crate) struct Publisher {
    cluster: Arc<Cluster>,
    /// Made at the first publish, so that a consumer needs no right to produce.
    producer: tokio::sync::Mutex<Option<Arc<Producer>>>,
}

impl Publisher {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, producer: tokio::sync::Mutex::default() }
    }

    pub(crate) async fn publish(
        &self,
        queue: &Address,
        part: Part,
        batch: &[Arc<Message>],
    ) -> Vec<Result<()>> {
        let mut results = self.attempt(queue, part, batch).await;
        // The producer's view of a topic may be older than the topic. A new one tells the truth.
        let unsent = |result: &Result<()>| {
            result
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::NotFound && !error.may_have_arrived())
        };
        if results.iter().any(unsent) {
            let failures = results.iter_mut().zip(batch).filter(|(result, _)| unsent(result));
            let (slots, again): (Vec<_>, Vec<_>) =
                failures.map(|(slot, message)| (slot, message.clone())).unzip();
            slots
                .into_iter()
                .zip(self.attempt(queue, part, &again).await)
                .for_each(|(slot, new)| *slot = new);
        }
        results
    }

    pub(crate) async fn close(&self) {
        self.producer.lock().await.take();
    }

    async fn attempt(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        let (producer, route) = match self.route(queue, part).await {
            Ok(found) => found,
            Err(error) => return vec![Err(error); batch.len()],
        };
        let reports = timeout(2 * self.cluster.settings.publish_timeout, producer.send(&route, batch));
        let everything =
            |code| (0..batch.len()).map(|index| Failure { index, code, in_doubt: true }).collect();
        let failures = match self.cluster.link.closing.run_until_cancelled(reports).await {
            Some(Ok(Ok(failures))) => failures,
            Some(_) => everything(Code::Fatal),
            None => return vec![Err(closed().in_doubt()); batch.len()],
        };
        let mut results = vec![Ok(()); batch.len()];
        for Failure { index, code, in_doubt } in failures {
            if code == Code::Fatal || kind_of(code) == ErrorKind::NotFound {
                producer.retired.store(true, Relaxed);
            }
            let error = failed(format_args!("publish to the topic {}", route.topic.name), code);
            results[index] = Err(if in_doubt { error.in_doubt() } else { error });
        }
        results
    }

    async fn route(&self, queue: &Address, part: Part) -> Result<(Arc<Producer>, Arc<Route>)> {
        let name = queue.name(part);
        let mut producer = self.producer().await?;
        let known = producer.routes.lock().get(&name).cloned();
        if let Some(route) = known.as_ref().filter(|route| route.seen.elapsed() < ROUTE_LASTS) {
            return Ok((producer, route.clone()));
        }
        if let Part::Delay(_) = part {
            self.cluster.create(queue, &[part]).await?;
        }
        let topic = self.cluster.describe(&[&name]).await?.require(&name)?.clone();
        if known.is_some_and(|known| known.topic.id != topic.id) {
            producer.retired.store(true, Relaxed);
            producer = self.producer().await?;
        }
        // Short-lived processes must not all start at the same partition.
        let turn = AtomicUsize::new(fastrand::usize(..=topic.led.len()));
        let route = Arc::new(Route { topic, seen: Instant::now(), turn });
        producer.routes.lock().insert(name, route.clone());
        Ok((producer, route))
    }

    async fn producer(&self) -> Result<Arc<Producer>> {
        let mut slot = self.producer.lock().await;
        if self.cluster.link.closing.is_cancelled() {
            return Err(closed());
        }
        if let Some(producer) = slot.as_ref().filter(|producer| producer.is_sound()) {
            return Ok(producer.clone());
        }
        let cluster = self.cluster.clone();
        let producer = spawn_blocking(move || Producer::new(&cluster)).await.map_err(|_| closed())??;
        Ok(slot.insert(Arc::new(producer)).clone())
    }
}

struct Route {
    topic: Topic,
    seen: Instant,
    /// Counts the runs of messages without a key.
    turn: AtomicUsize,
}

impl Route {
    fn next_partition(&self) -> Option<i32> {
        let led = &self.topic.led;
        self.turn.fetch_add(1, Relaxed).checked_rem(led.len()).map(|turn| led[turn])
    }
}

/// A retired producer lives on until its batches have their reports.
struct Producer {
    client: Detached<ThreadedProducer<Reporter>>,
    routes: Mutex<HashMap<String, Arc<Route>>>,
    retired: AtomicBool,
}

impl Producer {
    fn new(cluster: &Cluster) -> Result<Self> {
        let settings = &cluster.settings;
        let config = settings.config(&[
            ("enable.idempotence", &true),
            ("acks", &"all"),
            ("partitioner", &"murmur2_random"),
            // Batches form while the five requests that may be in flight are.
            ("linger.ms", &0),
            ("topic.metadata.propagation.max.ms", &0),
            ("message.max.bytes", &settings.max_record_bytes()),
            ("batch.size", &settings.max_message_bytes.min(1_000_000)),
            ("message.timeout.ms", &settings.publish_timeout.as_millis()),
            // The caller bounds what is in flight.
            ("queue.buffering.max.messages", &0),
        ]);
        let client: KafkaResult<ThreadedProducer<_>> =
            config.create_with_context(Reporter(settings.secrets.clone()));
        let client = Detached::new(client.map_err(|error| settings.refusal(&error))?, &cluster.link.threads);
        // librdkafka asks for its producer id when metadata arrives from a broker proper, or else half a
        // second later. With the bootstrap over, the first topic's metadata is of that kind.
        client.client().fetch_cluster_id(Duration::from_millis(500));
        Ok(Self { client, routes: Mutex::default(), retired: AtomicBool::new(false) })
    }

    fn is_sound(&self) -> bool {
        !self.retired.load(Relaxed) && self.client.client().fatal_error().is_none()
    }

    fn send(&self, route: &Route, batch: &[Arc<Message>]) -> oneshot::Receiver<Vec<Failure>> {
        let (done, reports) = oneshot::channel();
        let outcome = Arc::new(Outcome { failures: Mutex::default(), done: Some(done) });
        // With no linger, the faster the records are queued, the fewer requests they take.
        let mut scratch = String::new();
        let headers: Vec<_> = batch.iter().map(|message| record::headers(message, &mut scratch)).collect();
        let run = batch.len().div_ceil(route.topic.led.len().max(1)).max(MIN_RUN);
        let (mut keyless, mut spread) = (0, None);
        for (index, (message, headers)) in batch.iter().zip(headers).enumerate() {
            let key = message.sequence_key.as_deref();
            if key.is_none() {
                if keyless % run == 0 {
                    spread = route.next_partition();
                }
                keyless += 1;
            }
            let record = BaseRecord {
                topic: &route.topic.name,
                partition: spread.filter(|_| key.is_none()),
                payload: Some(&message.body[..]),
                key,
                timestamp: None,
                headers,
                delivery_opaque: Box::new((outcome.clone(), index)),
            };
            if let Err((error, _)) = self.client.send(record) {
                outcome.failures.lock().push(Failure { index, code: code_of(&error), in_doubt: false });
            }
        }
        reports
    }
}

struct Failure {
    index: usize,
    code: Code,
    in_doubt: bool,
}

/// Each record holds a reference until its report, so the last report sends the batch's failures.
struct Outcome {
    failures: Mutex<Vec<Failure>>,
    done: Option<oneshot::Sender<Vec<Failure>>>,
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if let Some(done) = self.done.take() {
            // A cancelled publish listens no more.
            let _ = done.send(mem::take(self.failures.get_mut()));
        }
    }
}

struct Reporter(Secrets);

impl ClientContext for Reporter {
    fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
        self.0.log(line);
    }

    fn error(&self, _: KafkaError, reason: &str) {
        self.0.log(reason);
    }
}

impl ProducerContext for Reporter {
    type DeliveryOpaque = Box<(Arc<Outcome>, usize)>;

    fn delivery(&self, report: &DeliveryResult<'_>, sent: Self::DeliveryOpaque) {
        let (outcome, index) = *sent;
        if let Err((error, record)) = report {
            let in_doubt = native::may_be_stored(record);
            outcome.failures.lock().push(Failure { index, code: code_of(error), in_doubt });
        }
    }
}
