//! A librdkafka consumer in one group, with what it reports turned into events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use onceq_core::backend::Part;
use onceq_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::{Shared, interrupted};
use crate::client::{Secrets, code_of, failed, kind_of};
use crate::cluster::{Partition, list};
use crate::names;
use crate::native::{Queue, is_member};
use crate::offsets::Checkpoint;

/// What librdkafka keeps for a queued record besides its payload: its own structures, and the headers.
const RECORD_OVERHEAD: usize = 700;
/// How long a leaving member waits for one answer from the coordinator.
const ANSWER_WAIT: Duration = Duration::from_secs(1);

/// The group waits for an answer to each `Assigned` and `Revoked`.
pub(super) enum Event {
    Assigned(Vec<Partition>),
    Revoked(Vec<Partition>),
    Committed(Vec<(Partition, Result<(), Code>)>),
    Failed(Code),
}

pub(super) struct Group {
    pub(super) name: String,
    events: Queue,
    consumer: Arc<BaseConsumer<Inbox>>,
}

impl Group {
    /// Events wake the calling thread, which must also be the one to drop the group.
    pub(super) fn new(shared: &Shared, part: Part, partitions: usize) -> Result<Self> {
        let settings = &shared.cluster.settings;
        let name = names::group(&shared.queue, part);
        let lease = shared.lease.as_millis();
        // The limits on a partition's queue are the back-pressure. Pausing would throw the queue away.
        // A third each goes to payloads, to their overhead, and to the fetch that passes those limits.
        let total = (shared.intake.max_bytes / if part == Part::Main { 3 } else { 12 }).min(64 << 20);
        let each = (total / partitions.max(1)).max(32 << 10);
        // A fetch that waits on empty partitions holds up the refill of the others, so the wait is short.
        let (fetch_wait, full_wait) = if part == Part::Main { (100, 5) } else { (250, 50) };
        let config = settings.config(&[
            ("group.id", &name),
            ("group.protocol", &"classic"),
            ("partition.assignment.strategy", &"cooperative-sticky"),
            ("session.timeout.ms", &lease),
            ("heartbeat.interval.ms", &(shared.tick() / 2).as_millis()),
            ("max.poll.interval.ms", &(lease + 60_000)),
            // A commit can wait behind a join, and a join waits for a dead member's session to end.
            ("socket.timeout.ms", &(lease + 10_000).min(300_000)),
            ("enable.auto.commit", &false),
            ("enable.auto.offset.store", &false),
            ("auto.offset.reset", &"error"),
            ("enable.partition.eof", &true),
            ("queued.min.messages", &(each / RECORD_OVERHEAD)),
            ("queued.max.messages.kbytes", &(each >> 10)),
            ("fetch.message.max.bytes", &each.min(1 << 20)),
            ("fetch.max.bytes", &total.max(1 << 20)),
            ("fetch.wait.max.ms", &fetch_wait),
            ("fetch.queue.backoff.ms", &full_wait),
            ("fetch.error.backoff.ms", &100),
        ]);
        let inbox = Inbox {
            events: Mutex::default(),
            leaving: AtomicBool::new(false),
            secrets: settings.secrets.clone(),
        };
        let consumer = Arc::new(config.create_with_context(inbox).map_err(|e| settings.refusal(&e))?);
        let thread = thread::current();
        let events = Queue::of_group(&consumer, move || thread.unpark());
        Ok(Self {
            events: events.map_err(|code| failed(format!("join the group {name}"), code))?,
            name,
            consumer,
        })
    }

    pub(super) fn subscribe(&self, topics: &[String]) -> Result<()> {
        let topics: Vec<_> = topics.iter().map(String::as_str).collect();
        self.check(self.consumer.subscribe(&topics))
    }

    pub(super) fn next_event(&self) -> Option<Event> {
        loop {
            let polled = self.consumer.poll(Duration::ZERO);
            if let Some(event) = self.consumer.context().events.lock().pop_front() {
                return Some(event);
            }
            match polled {
                // Every partition has its own queue. To pass over a record here would lose it.
                Some(Ok(_)) => return Some(Event::Failed(Code::State)),
                Some(Err(KafkaError::MessageConsumptionFatal(code))) => return Some(Event::Failed(code)),
                Some(Err(error)) if is_lasting(code_of(&error)) => {
                    return Some(Event::Failed(code_of(&error)));
                }
                _ if self.events.is_empty() => return None,
                _ => {}
            }
        }
    }

    /// librdkafka sends a heartbeat only when its main thread wakes, which unprompted is once a second.
    pub(super) fn prompt_heartbeat(&self) {
        let _ = self.consumer.assignment();
    }

    pub(super) fn has_lost_its_assignment(&self) -> bool {
        self.consumer.assignment_lost()
    }

    pub(super) fn queue_of(
        &self,
        partition: &Partition,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Queue> {
        let queue = Queue::of_partition(&self.consumer, &partition.topic, partition.index, wake);
        queue.map_err(|code| interrupted(format_args!("read {partition}"), code))
    }

    pub(super) fn assign(&self, starts: &[(Partition, Offset)]) -> Result<()> {
        self.check(self.consumer.incremental_assign(&list(starts.iter().map(|(at, start)| (at, *start)))))
    }

    pub(super) fn unassign(&self, partitions: &[Partition]) -> Result<()> {
        self.check(unassign(&self.consumer, partitions))
    }

    /// The result comes as [`Event::Committed`].
    pub(super) fn commit(&self, checkpoints: &[(Partition, Checkpoint)]) -> Result<()> {
        let offsets =
            list(checkpoints.iter().map(|(at, checkpoint)| (at, Offset::Offset(checkpoint.offset))));
        for (mut entry, (_, checkpoint)) in offsets.elements().into_iter().zip(checkpoints) {
            entry.set_metadata(&checkpoint.metadata);
        }
        let started = self.events.commit(&self.consumer, &offsets);
        started.map_err(|code| interrupted(format_args!("commit for the group {}", self.name), code))
    }

    /// Tells the group, so that it need not wait for the session to end. Dropping the consumer would not
    /// if it is joining or has no partition.
    pub(super) fn leave(&self, topic: &str, lease: Duration) {
        self.consumer.context().leaving.store(true, Relaxed);
        let poll_until = |member: bool, patience| {
            let deadline = Instant::now() + patience;
            while is_member(&self.consumer) != member && Instant::now() < deadline {
                while self.next_event().is_some() {}
                thread::park_timeout(Duration::from_millis(5));
            }
        };
        // The broker already waits for a member whose id is still on its way here.
        poll_until(true, ANSWER_WAIT);
        self.consumer.unsubscribe();
        poll_until(false, lease);
        // The coordinator answers in order, so after this it has seen the member leave.
        let any = TopicPartitionList::from_iter([(topic.to_owned(), 0, Offset::Invalid)]);
        let _ = self.consumer.committed_offsets(any, ANSWER_WAIT);
    }

    fn check(&self, result: KafkaResult<()>) -> Result<()> {
        result.map_err(|error| Error::unavailable(format!("the group {}: {error}", self.name)))
    }
}

/// librdkafka reconnects by itself, and a handshake that is cut short can look like a refusal.
fn is_lasting(code: Code) -> bool {
    kind_of(code) != ErrorKind::Unavailable && !matches!(code, Code::SSL | Code::Authentication)
}

struct Inbox {
    events: Mutex<VecDeque<Event>>,
    /// From then on nobody reads the events, and the consumer's drop would wait for an answer forever.
    leaving: AtomicBool,
    secrets: Secrets,
}

impl ClientContext for Inbox {
    fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
        self.secrets.log(line);
    }

    fn error(&self, _: KafkaError, reason: &str) {
        self.secrets.log(reason);
    }
}

impl ConsumerContext for Inbox {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        change: RDKafkaRespErr,
        list: &mut TopicPartitionList,
    ) {
        let partitions = list.elements().iter().map(partition).collect();
        match (change.into(), self.leaving.load(Relaxed)) {
            (Code::AssignPartitions, false) => self.events.lock().push_back(Event::Assigned(partitions)),
            (_, false) => self.events.lock().push_back(Event::Revoked(partitions)),
            (Code::AssignPartitions, true) => drop(consumer.incremental_assign(&TopicPartitionList::new())),
            (_, true) => drop(unassign(consumer, &partitions)),
        }
    }

    fn commit_callback(&self, result: KafkaResult<()>, list: &TopicPartitionList) {
        let outcome = |entry: &TopicPartitionListElem<'_>| {
            (partition(entry), entry.error().and(result.clone()).map_err(|error| code_of(&error)))
        };
        self.events.lock().push_back(Event::Committed(list.elements().iter().map(outcome).collect()));
    }
}

fn partition(entry: &TopicPartitionListElem<'_>) -> Partition {
    Partition { topic: entry.topic().into(), index: entry.partition() }
}

/// Leaves out what a leaving member declined. librdkafka would refuse the whole list, and wait on.
fn unassign(consumer: &BaseConsumer<Inbox>, partitions: &[Partition]) -> KafkaResult<()> {
    let assigned = consumer.assignment()?;
    let held = partitions.iter().filter(|at| assigned.find_partition(&at.topic, at.index).is_some());
    consumer.incremental_unassign(&list(held.map(|at| (at, Offset::Invalid))))
}
