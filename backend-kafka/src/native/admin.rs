//! Admin requests that `rdkafka` does not wrap. They need no runtime, and librdkafka times them out.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CString;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;
use rdkafka::error::KafkaResult;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::{Code, Owned, Queue, check, items, sys, text};
use crate::client::Detached;
use crate::cluster::{Partition, Topic, list};
use crate::offsets::Checkpoint;

type Answer<T> = Result<T, Code>;

/// An admin client. Its requests time out after `socket.timeout.ms`.
#[derive(Clone)]
pub(crate) struct Admin(Arc<Detached<AdminClient<DefaultClientContext>>>);

impl Deref for Admin {
    type Target = AdminClient<DefaultClientContext>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

// SAFETY, throughout: a request copies its arguments, and an event owns everything that is read from it.
impl Admin {
    pub(crate) fn new(mut config: ClientConfig, threads: &TaskTracker) -> KafkaResult<Self> {
        config.set("enabled_events", sys::RD_KAFKA_EVENT_ERROR.to_string());
        Ok(Self(Arc::new(Detached::new(config.create()?, threads))))
    }

    /// The connection errors since the last call. It also empties the log, which nobody else reads.
    pub(crate) fn troubles(&self) -> Vec<(Code, String)> {
        let client = self.inner().native_ptr();
        let mut troubles = Vec::new();
        unsafe {
            let Some(main) = Owned::new(sys::rd_kafka_queue_get_main(client), sys::rd_kafka_queue_destroy)
            else {
                return troubles;
            };
            while let Some(event) =
                Owned::new(sys::rd_kafka_queue_poll(main.get(), 0), sys::rd_kafka_event_destroy)
            {
                if let Err(code) = check(sys::rd_kafka_event_error(event.get())) {
                    troubles.push((code, text(sys::rd_kafka_event_error_string(event.get()))));
                }
            }
        }
        troubles
    }

    /// The ids of the live brokers.
    pub(crate) async fn brokers(&self) -> Answer<Vec<i32>> {
        self.request(
            |client, queue| unsafe { sys::rd_kafka_DescribeCluster(client, ptr::null(), queue) },
            |event| unsafe {
                let nodes = listed(sys::rd_kafka_DescribeCluster_result_nodes, event);
                Ok(nodes.map(|node| sys::rd_kafka_Node_id(node)).collect())
            },
        )
        .await
    }

    /// Asks a broker, not the client's cache.
    pub(crate) async fn topics(&self, names: BTreeSet<&str>) -> Answer<HashMap<String, Answer<Topic>>> {
        let names: Result<Vec<_>, _> = names.into_iter().map(CString::new).collect();
        let names = names.map_err(|_| Code::InvalidTopic)?;
        self.request(
            |client, queue| unsafe {
                let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
                let topics = sys::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len());
                sys::rd_kafka_DescribeTopics(client, topics, ptr::null(), queue);
                sys::rd_kafka_TopicCollection_destroy(topics);
            },
            |event| unsafe {
                let topics = listed(sys::rd_kafka_DescribeTopics_result_topics, event);
                Ok(topics.map(|raw| (text(sys::rd_kafka_TopicDescription_name(raw)), topic(raw))).collect())
            },
        )
        .await
    }

    /// The first or the last-plus-one offset of each partition.
    pub(crate) async fn offsets(
        &self,
        partitions: &[Partition],
        at: Offset,
    ) -> Answer<HashMap<Partition, i64>> {
        let wanted = list(partitions.iter().map(|partition| (partition, at)));
        self.request(
            move |client, queue| unsafe {
                sys::rd_kafka_ListOffsets(client, wanted.ptr(), ptr::null(), queue)
            },
            |event| unsafe {
                let infos = listed(sys::rd_kafka_ListOffsets_result_infos, event);
                let entries = infos
                    .filter_map(|info| sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info).as_ref());
                entries.map(|entry| Ok((partition(entry)?, entry.offset))).collect()
            },
        )
        .await
    }

    /// What a group has committed, read without joining it.
    pub(crate) async fn committed(
        &self,
        group: &str,
        partitions: &[Partition],
    ) -> Answer<HashMap<Partition, Checkpoint>> {
        let group = CString::new(group).map_err(|_| Code::InvalidGroupId)?;
        let wanted: TopicPartitionList =
            list(partitions.iter().map(|partition| (partition, Offset::Invalid)));
        self.request(
            move |client, queue| unsafe {
                let mut request = sys::rd_kafka_ListConsumerGroupOffsets_new(group.as_ptr(), wanted.ptr());
                sys::rd_kafka_ListConsumerGroupOffsets(client, &mut request, 1, ptr::null(), queue);
                sys::rd_kafka_ListConsumerGroupOffsets_destroy(request);
            },
            |event| unsafe {
                let mut groups = listed(sys::rd_kafka_ListConsumerGroupOffsets_result_groups, event);
                let group = groups.next().ok_or(Code::BadMessage)?;
                check_object(sys::rd_kafka_group_result_error(group))?;
                let entries =
                    sys::rd_kafka_group_result_partitions(group).as_ref().ok_or(Code::BadMessage)?;
                let mut checkpoints = HashMap::new();
                for entry in items(entries.elems, entries.cnt as usize) {
                    let partition = partition(entry)?;
                    let metadata = String::from_utf8_lossy(items(entry.metadata.cast(), entry.metadata_size));
                    if entry.offset >= 0 {
                        checkpoints.insert(
                            partition,
                            Checkpoint { offset: entry.offset, metadata: metadata.into() },
                        );
                    }
                }
                Ok(checkpoints)
            },
        )
        .await
    }

    pub(crate) async fn members(&self, group: &str) -> Answer<usize> {
        let group = CString::new(group).map_err(|_| Code::InvalidGroupId)?;
        self.request(
            |client, queue| unsafe {
                sys::rd_kafka_DescribeConsumerGroups(client, &mut group.as_ptr(), 1, ptr::null(), queue);
            },
            |event| unsafe {
                let mut groups = listed(sys::rd_kafka_DescribeConsumerGroups_result_groups, event);
                let group = groups.next().ok_or(Code::BadMessage)?;
                check_object(sys::rd_kafka_ConsumerGroupDescription_error(group))?;
                Ok(sys::rd_kafka_ConsumerGroupDescription_member_count(group))
            },
        )
        .await
    }

    async fn request<T>(
        &self,
        send: impl FnOnce(*mut sys::rd_kafka_t, *mut sys::rd_kafka_queue_t),
        read: impl FnOnce(*const sys::rd_kafka_event_t) -> Answer<T>,
    ) -> Answer<T> {
        let answered = Arc::new(Notify::new());
        let queue = unsafe {
            let answered = answered.clone();
            let raw = sys::rd_kafka_queue_new(self.inner().native_ptr());
            Queue::new(raw, self.0.clone(), move || answered.notify_one())?
        };
        send(self.inner().native_ptr(), queue.raw());
        loop {
            answered.notified().await;
            if let Some(event) = queue.event() {
                check(unsafe { sys::rd_kafka_event_error(event.get()) })?;
                return read(event.get());
            }
        }
    }
}

/// # Safety
/// `getter` returns an array of `owner`, which outlives the iterator.
unsafe fn listed<O, T: 'static>(
    getter: unsafe extern "C" fn(*const O, *mut usize) -> *mut *const T,
    owner: *const O,
) -> impl Iterator<Item = *const T> {
    let mut count = 0;
    let start = unsafe { getter(owner, &mut count) };
    unsafe { items(start, count) }.iter().copied()
}

unsafe fn check_object(error: *const sys::rd_kafka_error_t) -> Answer<()> {
    if error.is_null() { Ok(()) } else { check(unsafe { sys::rd_kafka_error_code(error) }) }
}

unsafe fn partition(entry: &sys::rd_kafka_topic_partition_t) -> Answer<Partition> {
    check(entry.err).map(|()| Partition { topic: unsafe { text(entry.topic) }, index: entry.partition })
}

unsafe fn topic(raw: *const sys::rd_kafka_TopicDescription_t) -> Answer<Topic> {
    unsafe {
        check_object(sys::rd_kafka_TopicDescription_error(raw))?;
        let id = sys::rd_kafka_TopicDescription_topic_id(raw);
        let id =
            [sys::rd_kafka_Uuid_most_significant_bits(id), sys::rd_kafka_Uuid_least_significant_bits(id)];
        let mut topic = Topic {
            name: text(sys::rd_kafka_TopicDescription_name(raw)),
            id: BASE64_URL_SAFE_NO_PAD.encode(id.map(i64::to_be_bytes).as_flattened()),
            ..Topic::default()
        };
        for info in listed(sys::rd_kafka_TopicDescription_partitions, raw) {
            topic.partitions += 1;
            topic.replicas = listed(sys::rd_kafka_TopicPartitionInfo_replicas, info).count() as i32;
            if !sys::rd_kafka_TopicPartitionInfo_leader(info).is_null() {
                topic.led.push(sys::rd_kafka_TopicPartitionInfo_partition(info));
            }
        }
        Ok(topic)
    }
}
