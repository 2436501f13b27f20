//! Creates, compares, counts and deletes the SQS queues behind a logical one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_sqs::types::QueueAttributeName as Name;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use moka::future::Cache;
use onceq_core::backend::{Address, Counts, Part, Survey};
use onceq_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

use crate::api::Api;
use crate::directory::{Attributes, DELETION_TIME, Directory, Queue, figure, if_present};
use crate::error::code;
use crate::{batch, names, wire};

/// The longest that SQS keeps a message, in seconds: 14 days.
pub(crate) const RETENTION: u64 = 14 * 24 * 60 * 60;
/// Attributes have no bulk call, so a survey trusts what it read for this long.
const DRIFT_MEMORY: Duration = Duration::from_secs(5 * 60);
/// AWS's counts can take this long to catch up.
const COUNT_LAG: Duration = Duration::from_secs(60);
/// AWS wants this long between making a queue and using it.
const CREATION_TIME: Duration = Duration::from_secs(1);
const RECREATE_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Topology {
    api: Arc<Api>,
    directory: Arc<Directory>,
    drift: Cache<String, Vec<String>>,
}

impl Topology {
    pub(crate) fn new(api: Arc<Api>, directory: Arc<Directory>) -> Self {
        Self { api, directory, drift: Cache::builder().time_to_live(DRIFT_MEMORY).build() }
    }

    pub(crate) async fn create(&self, queue: &Address) -> Result<()> {
        // The main part comes last, so that whoever finds it finds the others too.
        let mut made = false;
        for part in queue.own_parts().into_iter().rev() {
            let name = names::physical(queue, part);
            if self.directory.find(&name).await?.is_none() {
                self.make(&name)
                    .await
                    .map_err(|error| error.context(format_args!("cannot create {name}")))?;
                self.drift.invalidate(&name).await;
                made = true;
            }
        }
        if made && self.api.lags() {
            sleep(CREATION_TIME).await;
        }
        Ok(())
    }

    /// Makes one queue, waiting out the minute for which SQS refuses the name of a deleted one.
    async fn make(&self, name: &str) -> Result<()> {
        let give_up = Instant::now() + DELETION_TIME * 3 / 2;
        while Instant::now() < give_up {
            if !self.directory.is_dying(name) {
                let request = self.api.client().create_queue().queue_name(name);
                let reply =
                    self.api.call(Duration::ZERO, request.set_attributes(Some(settings(name))).send());
                let Err(error) = reply.await else { return Ok(()) };
                match code(&error) {
                    "QueueAlreadyExists" | "QueueNameExists" => return Ok(()),
                    "QueueDeletedRecently" => {
                        tracing::debug!(queue = name, "waiting for SQS to free the name")
                    }
                    _ => return Err(error),
                }
            }
            sleep(RECREATE_PAUSE).await;
        }
        Err(Error::unavailable("SQS is still deleting a queue of that name; try again"))
    }

    pub(crate) async fn survey(&self, queues: &[Address]) -> Result<Vec<Survey>> {
        let listed = self.list(queues).await?;
        let surveys: Vec<_> = queues.iter().map(|queue| self.survey_one(queue, &listed)).collect();
        stream::iter(surveys).buffered(batch::OVERLAP).try_collect().await
    }

    async fn list(&self, queues: &[Address]) -> Result<HashMap<String, Queue>> {
        let prefixes: BTreeSet<_> = if queues.iter().any(|queue| queue.existing.is_some()) {
            [None].into()
        } else {
            queues.iter().map(|queue| Some(names::prefix(queue))).collect()
        };
        let mut listed = HashMap::new();
        for prefix in prefixes {
            match self.directory.list(prefix).await {
                Ok(found) => listed.extend(found.into_iter().map(|queue| (queue.name.clone(), queue))),
                // The right to list covers the whole account, so many roles lack it.
                Err(error) if error.kind() == ErrorKind::Denied => break,
                Err(error) => return Err(error.context("cannot list the queues")),
            }
        }
        Ok(listed)
    }

    async fn survey_one(&self, queue: &Address, listed: &HashMap<String, Queue>) -> Result<Survey> {
        let mut survey = Survey::default();
        for part in all_parts(queue) {
            let name = names::physical(queue, part);
            // A new queue can be missing from the list, so only asking for it proves its absence.
            let found = match listed.get(&name) {
                Some(found) => Some(found.clone()),
                None => self.directory.find(&name).await?,
            };
            let drift = match found {
                Some(_) if part == Part::Main && queue.existing.is_some() => Some(Vec::new()),
                Some(found) => if_present(self.recall_drift(&found).await)?,
                None => None,
            };
            match drift {
                Some(drift) => survey.drift.extend(drift),
                None => {
                    self.drift.invalidate(&name).await;
                    survey.missing.push(name);
                }
            }
        }
        Ok(survey)
    }

    async fn recall_drift(&self, queue: &Queue) -> Result<Vec<String>> {
        let read = async { Ok(drift(&queue.name, &queue.attributes(&self.api).await?)) };
        self.drift.try_get_with_by_ref(&queue.name, read).await.map_err(Arc::unwrap_or_clone)
    }

    pub(crate) async fn count(&self, queue: &Address) -> Result<Counts> {
        let read = |part| async move {
            let attributes = async {
                self.directory.recall(&names::physical(queue, part)).await?.attributes(&self.api).await
            };
            Ok::<_, Error>((part, if_present(attributes.await)?.unwrap_or_default()))
        };
        let mut counts = Counts::default();
        for (part, attributes) in try_join_all(all_parts(queue).into_iter().map(read)).await? {
            let ready = figure(&attributes, &Name::ApproximateNumberOfMessages);
            match part {
                Part::Isolation => counts.isolated = ready,
                Part::Review => counts.review = ready,
                Part::Main | Part::Delay(_) => counts.ready = ready,
            }
            let in_flight = figure(&attributes, &Name::ApproximateNumberOfMessagesNotVisible);
            counts.in_flight = Some(counts.in_flight.unwrap_or_default().saturating_add(in_flight));
            let delayed = figure(&attributes, &Name::ApproximateNumberOfMessagesDelayed);
            counts.delayed = counts.delayed.saturating_add(delayed);
        }
        counts.staleness = if self.api.lags() { COUNT_LAG } else { Duration::ZERO };
        Ok(counts)
    }

    pub(crate) async fn delete(&self, queue: &Address) -> Result<()> {
        for part in queue.own_parts() {
            let Some(found) = self.directory.find(&names::physical(queue, part)).await? else { continue };
            let request = self.api.client().delete_queue().queue_url(&found.url);
            if_present(self.api.call(Duration::ZERO, request.send()).await)
                .map_err(found.failed_to("delete"))?;
            self.directory.note_deleted(&found.name).await;
        }
        Ok(())
    }
}

fn all_parts(queue: &Address) -> Vec<Part> {
    queue.existing.iter().map(|_| Part::Main).chain(queue.own_parts()).collect()
}

/// No queue has a redrive policy: SQS would move messages behind the engine's back, and it counts mere
/// prefetching and browsing against them.
fn settings(name: &str) -> Attributes {
    let mut settings = Attributes::from([
        (Name::MessageRetentionPeriod, RETENTION.to_string()),
        (Name::MaximumMessageSize, wire::MAX_BYTES.to_string()),
        (Name::DelaySeconds, "0".into()),
    ]);
    if names::is_fifo(name) {
        settings.extend([
            (Name::FifoQueue, "true".into()),
            (Name::DeduplicationScope, "messageGroup".into()),
            (Name::FifoThroughputLimit, "perMessageGroupId".into()),
        ]);
    }
    settings
}

/// A setting that the server does not report is one that it does not have.
fn drift(name: &str, actual: &Attributes) -> Vec<String> {
    let wanted = settings(name).into_iter().chain([(Name::RedrivePolicy, "none".into())]);
    let differences = wanted.filter_map(|(setting, right)| {
        let value = actual.get(&setting).filter(|value| !value.is_empty() && **value != right)?;
        Some(format!("{name} has {setting} {value}; it should be {right}"))
    });
    differences.collect::<BTreeSet<_>>().into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_only_aws_reports_are_compared() {
        let mut actual = settings("q.fifo");
        assert!(drift("q.fifo", &actual).is_empty());
        actual.insert(Name::MessageRetentionPeriod, "345600".into());
        actual.insert(Name::FifoThroughputLimit, "perQueue".into());
        assert_eq!(
            drift("q.fifo", &actual),
            [
                "q.fifo has FifoThroughputLimit perQueue; it should be perMessageGroupId",
                "q.fifo has MessageRetentionPeriod 345600; it should be 1209600",
            ]
        );
    }
}
