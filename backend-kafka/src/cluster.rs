//! Questions to the cluster about topics, offsets and groups.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join;
use onceq_core::{Error, ErrorKind, Result};
use rdkafka::admin::{AdminOptions, ResourceSpecifier};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{Offset, TopicPartitionList};
use tokio::task::spawn_blocking;

use crate::client::{code_of, failed};
use crate::link::Link;
use crate::offsets::Checkpoint;
use crate::settings::Settings;

const LISTING_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Partition {
    pub(crate) topic: String,
    pub(crate) index: i32,
}

impl Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {} of the topic {}", self.index, self.topic)
    }
}

pub(crate) fn list<'a>(offsets: impl IntoIterator<Item = (&'a Partition, Offset)>) -> TopicPartitionList {
    offsets
        .into_iter()
        .map(|(partition, offset)| (partition.topic.clone(), partition.index, offset))
        .collect()
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Topic {
    pub(crate) name: String,
    /// Differs for a topic that was deleted and made again.
    pub(crate) id: String,
    pub(crate) partitions: i32,
    pub(crate) replicas: i32,
    /// The partitions that have a leader.
    pub(crate) led: Vec<i32>,
}

impl Topic {
    pub(crate) fn partitions(&self) -> impl Iterator<Item = Partition> {
        (0..self.partitions).map(|index| Partition { topic: self.name.clone(), index })
    }
}

/// The answer to [`Cluster::describe`].
pub(crate) struct Topics(HashMap<String, Result<Topic, Code>>);

impl Topics {
    pub(crate) fn find(&self, name: &str) -> Result<Option<&Topic>> {
        match self.0.get(name) {
            Some(Ok(topic)) => Ok(Some(topic)),
            None | Some(Err(Code::UnknownTopicOrPartition)) => Ok(None),
            Some(Err(code)) => Err(failed(format_args!("describe the topic {name}"), *code)),
        }
    }

    pub(crate) fn require(&self, name: &str) -> Result<&Topic> {
        let missing = || format!("the Kafka topic {name} does not exist; create the queue first");
        self.find(name)?.ok_or_else(|| Error::new(ErrorKind::NotFound, missing()))
    }
}

pub(crate) struct Cluster {
    pub(crate) settings: Arc<Settings>,
    pub(crate) link: Link,
    /// The session timeouts that the brokers allow.
    pub(crate) sessions: Range<Duration>,
}

impl Cluster {
    pub(crate) async fn connect(settings: Settings) -> Result<Self> {
        let settings = Arc::new(settings);
        let usual = Duration::from_secs(6)..Duration::from_secs(1800);
        let mut cluster = Self { link: Link::new(settings.clone()), settings, sessions: usual };
        let link = &cluster.link;
        let brokers = link.ask(format!("connect to {}", cluster.settings.url), |admin| async move {
            tokio::select! {
                brokers = admin.brokers() => brokers,
                code = link.refusal() => Err(code),
            }
        });
        let broker = brokers.await?.first().copied().unwrap_or_default();
        // An account need not be allowed to read a broker's settings.
        let limits = cluster.configs(&[ResourceSpecifier::Broker(broker)]).await.unwrap_or_default();
        let limit = |end| limits.first()?.get(&format!("group.{end}.session.timeout.ms"))?.parse().ok();
        if let (Some(min), Some(max)) = (limit("min"), limit("max")) {
            cluster.sessions = Duration::from_millis(min)..Duration::from_millis(max);
        }
        Ok(cluster)
    }

    pub(crate) async fn describe<S: AsRef<str>>(&self, names: &[S]) -> Result<Topics> {
        let names: BTreeSet<_> = names.iter().map(AsRef::as_ref).collect();
        let Some(first) = names.first() else { return Ok(Topics(HashMap::new())) };
        let doing = format!("describe the topic {first}");
        self.link.ask(doing, |admin| async move { admin.topics(names).await.map(Topics) }).await
    }

    pub(crate) async fn topics_starting_with(&self, prefix: &str) -> Result<Vec<String>> {
        let all = self.link.ask("list the topics", |admin| async move {
            let fetched = spawn_blocking(move || admin.inner().fetch_metadata(None, LISTING_WAIT)).await;
            fetched.map_err(|_| Code::Fail)?.map_err(|error| code_of(&error))
        });
        let all = all.await?;
        let names = all.topics().iter().map(|topic| topic.name());
        Ok(names.filter(|name| name.starts_with(prefix)).map(Into::into).collect())
    }

    /// Each resource's settings, in order. Those of a missing or forbidden one are empty.
    pub(crate) async fn configs(
        &self,
        resources: &[ResourceSpecifier<'_>],
    ) -> Result<Vec<HashMap<String, String>>> {
        if resources.is_empty() {
            return Ok(Vec::new());
        }
        let described = self.link.ask("read Kafka's settings", |admin| async move {
            admin.describe_configs(resources, &AdminOptions::new()).await.map_err(|error| code_of(&error))
        });
        let entries =
            described.await?.into_iter().map(|resource| resource.into_iter().flat_map(|found| found.entries));
        Ok(entries
            .map(|entries| entries.filter_map(|entry| Some((entry.name, entry.value?))).collect())
            .collect())
    }

    /// The offsets that each partition's log holds.
    pub(crate) async fn logs(&self, partitions: &[Partition]) -> Result<HashMap<Partition, Range<i64>>> {
        let Some(first) = partitions.first() else { return Ok(HashMap::new()) };
        let logs =
            self.link.ask(format!("read the offsets of the topic {}", first.topic), |admin| async move {
                let at = |end| admin.offsets(partitions, end);
                let (starts, ends) = try_join(at(Offset::Beginning), at(Offset::End)).await?;
                let log = |at: &Partition| Some((at.clone(), *starts.get(at)?..*ends.get(at)?));
                partitions.iter().map(log).collect::<Option<_>>().ok_or(Code::Partial)
            });
        logs.await
    }

    pub(crate) async fn checkpoints(
        &self,
        group: &str,
        partitions: &[Partition],
    ) -> Result<HashMap<Partition, Checkpoint>> {
        if partitions.is_empty() {
            return Ok(HashMap::new());
        }
        let doing = format!("read the commits of the group {group}");
        self.link
            .ask(doing, |admin| async move { or_no_group(admin.committed(group, partitions).await) })
            .await
    }

    pub(crate) async fn members(&self, group: &str) -> Result<usize> {
        let doing = format!("describe the group {group}");
        self.link.ask(doing, |admin| async move { or_no_group(admin.members(group).await) }).await
    }
}

fn or_no_group<T: Default>(answer: Result<T, Code>) -> Result<T, Code> {
    answer.or_else(|code| if code == Code::GroupIdNotFound { Ok(T::default()) } else { Err(code) })
}
