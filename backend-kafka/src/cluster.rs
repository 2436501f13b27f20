//! The connection that asks the cluster about topics, offsets and groups.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display};
use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::future::try_join;
use onceq_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rdkafka::admin::{AdminOptions, ResourceSpecifier};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{Offset, TopicPartitionList};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::client::{closed, code_of, failed, kind_of};
use crate::native::Admin;
use crate::offsets::Checkpoint;
use crate::settings::Settings;

/// A host name may have a dead address before a live one, so one refused round proves nothing.
const CONNECT_ROUNDS: usize = 3;
/// How long a connection error explains the calls that time out after it.
const TROUBLE_LASTS: Duration = Duration::from_secs(45);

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
    pub(crate) settings: Settings,
    /// Counts the clients that have not ended yet.
    pub(crate) threads: TaskTracker,
    pub(crate) closing: CancellationToken,
    /// The session timeouts that the brokers allow. These are Kafka's defaults until they tell.
    pub(crate) sessions: Range<Duration>,
    admin: Mutex<Option<Admin>>,
    trouble: Mutex<Option<(Instant, Error)>>,
}

impl Cluster {
    pub(crate) async fn connect(settings: Settings) -> Result<Self> {
        let threads = TaskTracker::new();
        let (config, tracker) = (settings.config(&[]), threads.clone());
        let admin = spawn_blocking(move || Admin::new(config, &tracker)).await.map_err(|_| closed())?;
        let admin = admin.map_err(|error| settings.secrets.refusal(&error).context(&settings.url))?;
        let mut cluster = Self {
            settings,
            threads,
            closing: CancellationToken::new(),
            sessions: Duration::from_secs(6)..Duration::from_secs(1800),
            admin: Mutex::new(Some(admin.clone())),
            trouble: Mutex::default(),
        };
        let brokers = tokio::select! {
            brokers = admin.brokers() => brokers,
            code = cluster.refusal(&admin) => Err(code),
        };
        let doing = format!("connect to {}", cluster.settings.url);
        let broker =
            brokers.map_err(|code| cluster.explain(doing, code))?.first().copied().unwrap_or_default();
        // An account need not be allowed to read a broker's settings.
        let limits = cluster.configs(&[ResourceSpecifier::Broker(broker)]).await.unwrap_or_default();
        let limit = |name: &str| Some(Duration::from_millis(limits.first()?.get(name)?.parse().ok()?));
        if let (Some(min), Some(max)) =
            (limit("group.min.session.timeout.ms"), limit("group.max.session.timeout.ms"))
        {
            cluster.sessions = min..max;
        }
        Ok(cluster)
    }

    /// Returns once connecting is hopeless. librdkafka itself would try until the request timed out.
    async fn refusal(&self, admin: &Admin) -> Code {
        let mut rounds = 0;
        loop {
            for code in self.note_troubles(admin) {
                rounds += usize::from(code == Code::AllBrokersDown);
                if kind_of(code) == ErrorKind::Denied || rounds == CONNECT_ROUNDS {
                    return Code::AllBrokersDown;
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    fn note_troubles(&self, admin: &Admin) -> Vec<Code> {
        let troubles = admin.troubles();
        let telling = troubles.iter().filter(|(code, _)| *code != Code::AllBrokersDown);
        if let Some((code, reason)) = telling.max_by_key(|(code, _)| kind_of(*code) == ErrorKind::Denied) {
            let kind =
                if kind_of(*code) == ErrorKind::Denied { ErrorKind::Denied } else { ErrorKind::Unavailable };
            *self.trouble.lock() =
                Some((Instant::now(), Error::new(kind, self.settings.secrets.hide(reason))));
        }
        troubles.into_iter().map(|(code, _)| code).collect()
    }

    /// Like [`failed`], but silence is put down to the latest connection error.
    pub(crate) fn explain(&self, doing: impl Display, code: Code) -> Error {
        if let Err(closed) = self.admin() {
            return closed;
        }
        let silent = matches!(code, Code::OperationTimedOut | Code::TimedOutQueue | Code::AllBrokersDown);
        match &*self.trouble.lock() {
            Some((at, trouble)) if silent && at.elapsed() < TROUBLE_LASTS => {
                trouble.clone().context(format_args!("cannot {doing}"))
            }
            _ => failed(doing, code),
        }
    }

    pub(crate) fn admin(&self) -> Result<Admin> {
        let admin = self.admin.lock().clone().ok_or_else(closed)?;
        self.note_troubles(&admin);
        Ok(admin)
    }

    pub(crate) async fn describe<S: AsRef<str>>(&self, names: &[S]) -> Result<Topics> {
        let admin = self.admin()?;
        let names: BTreeSet<_> = names.iter().map(AsRef::as_ref).collect();
        let Some(&first) = names.first() else { return Ok(Topics(HashMap::new())) };
        let topics = admin.topics(names).await;
        topics.map(Topics).map_err(|code| self.explain(format_args!("describe the topic {first}"), code))
    }

    /// Each resource's settings, in order. Those of a missing or forbidden one are empty.
    pub(crate) async fn configs(
        &self,
        resources: &[ResourceSpecifier<'_>],
    ) -> Result<Vec<HashMap<String, String>>> {
        if resources.is_empty() {
            return Ok(Vec::new());
        }
        let described = self.admin()?.describe_configs(resources, &AdminOptions::new()).await;
        let described = described.map_err(|error| self.explain("read Kafka's settings", code_of(&error)))?;
        let entries =
            described.into_iter().map(|resource| resource.into_iter().flat_map(|found| found.entries));
        Ok(entries
            .map(|entries| entries.filter_map(|entry| Some((entry.name, entry.value?))).collect())
            .collect())
    }

    /// The offsets that each partition's log holds.
    pub(crate) async fn logs(&self, partitions: &[Partition]) -> Result<HashMap<Partition, Range<i64>>> {
        let Some(first) = partitions.first() else { return Ok(HashMap::new()) };
        let admin = self.admin()?;
        let both =
            try_join(admin.offsets(partitions, Offset::Beginning), admin.offsets(partitions, Offset::End));
        let doing = || format!("read the offsets of the topic {}", first.topic);
        let (starts, ends) = both.await.map_err(|code| self.explain(doing(), code))?;
        let log =
            |partition: &Partition| Some((partition.clone(), *starts.get(partition)?..*ends.get(partition)?));
        partitions.iter().map(log).collect::<Option<_>>().ok_or_else(|| failed(doing(), Code::Partial))
    }

    pub(crate) async fn checkpoints(
        &self,
        group: &str,
        partitions: &[Partition],
    ) -> Result<HashMap<Partition, Checkpoint>> {
        if partitions.is_empty() {
            return Ok(HashMap::new());
        }
        match self.admin()?.committed(group, partitions).await {
            Err(Code::GroupIdNotFound) => Ok(HashMap::new()),
            found => found
                .map_err(|code| self.explain(format_args!("read the commits of the group {group}"), code)),
        }
    }

    /// Lets go of the connection. It ends once the calls in progress do.
    pub(crate) fn close(&self) {
        self.admin.lock().take();
        self.threads.close();
    }
}
