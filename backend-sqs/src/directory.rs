//! Finds the URL by which SQS knows a queue. A URL only names the queue inside a request: every request
//! goes to the client's endpoint.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_sqs::types::QueueAttributeName;
use moka::future::Cache;
use onceq_core::{Error, ErrorKind, Result};

use crate::api::Api;
use crate::names;

/// For this long after a delete, AWS refuses the name, and may still confirm messages that it then drops.
pub(crate) const DELETION_TIME: Duration = Duration::from_secs(60);
/// SQS pages a listing only when it is given a page size. This is the largest.
const PAGE_SIZE: i32 = 1000;
const MAX_REMEMBERED: u64 = 100_000;

pub(crate) type Attributes = HashMap<QueueAttributeName, String>;

#[derive(Clone, Debug)]
pub(crate) struct Queue {
    pub(crate) name: String,
    pub(crate) url: String,
}

impl Queue {
    pub(crate) fn failed_to(&self, action: &'static str) -> impl Fn(Error) -> Error {
        move |error| error.context(format_args!("cannot {action} {}", self.name))
    }

    pub(crate) async fn attributes(&self, api: &Api) -> Result<Attributes> {
        let request = api.client().get_queue_attributes().queue_url(&self.url);
        let reply = api.call(Duration::ZERO, request.attribute_names(QueueAttributeName::All).send()).await;
        Ok(reply.map_err(self.failed_to("inspect"))?.attributes.unwrap_or_default())
    }
}

/// One of a queue's counts of messages.
pub(crate) fn figure(attributes: &Attributes, name: &QueueAttributeName) -> u64 {
    attributes.get(name).and_then(|value| value.parse().ok()).unwrap_or_default()
}

/// Turns "no such queue" into `None`.
pub(crate) fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(crate) struct Directory {
    api: Arc<Api>,
    /// A URL follows from the name, so it holds even if the queue is deleted and made again.
    known: Cache<String, Queue>,
    dying: Cache<String, ()>,
}

impl Directory {
    pub(crate) fn new(api: Arc<Api>) -> Self {
        Self {
            api,
            known: Cache::new(MAX_REMEMBERED),
            dying: Cache::builder().time_to_live(DELETION_TIME).build(),
        }
    }

    /// Asks SQS for the queue.
    pub(crate) async fn require(&self, name: &str) -> Result<Queue> {
        names::check(name)?;
        if self.is_dying(name) {
            return Err(Error::new(ErrorKind::NotFound, format!("the queue {name} was just deleted")));
        }
        let reply = self.api.call(Duration::ZERO, self.api.client().get_queue_url().queue_name(name).send());
        let url = reply
            .await
            .and_then(|reply| reply.queue_url.ok_or_else(|| Error::unavailable("SQS sent no URL")));
        let url = url.map_err(|error| error.context(format_args!("cannot find {name}")))?;
        let queue = Queue { name: name.into(), url };
        self.known.insert(name.into(), queue.clone()).await;
        Ok(queue)
    }

    pub(crate) async fn find(&self, name: &str) -> Result<Option<Queue>> {
        if_present(self.require(name).await)
    }

    /// Asks only the first time, so the queue may be gone by now.
    pub(crate) async fn recall(&self, name: &str) -> Result<Queue> {
        match self.known.get(name).await {
            Some(queue) => Ok(queue),
            None => self.require(name).await,
        }
    }

    /// The queues whose names start with `prefix`. On AWS it can lag a minute behind.
    pub(crate) async fn list(&self, prefix: Option<String>) -> Result<Vec<Queue>> {
        let request = self.api.client().list_queues().set_queue_name_prefix(prefix);
        let mut pages = request.into_paginator().page_size(PAGE_SIZE).send();
        let mut queues = Vec::new();
        while let Some(page) = self.api.call(Duration::ZERO, pages.try_next()).await? {
            for url in page.queue_urls.unwrap_or_default() {
                queues.push(Queue { name: url.rsplit('/').next().unwrap_or_default().into(), url });
            }
        }
        queues.retain(|queue| !self.is_dying(&queue.name));
        Ok(queues)
    }

    pub(crate) async fn note_deleted(&self, name: &str) {
        if self.api.lags() {
            self.dying.insert(name.into(), ()).await;
        }
        self.known.invalidate(name).await;
    }

    /// Whether this connection deleted the queue less than [`DELETION_TIME`] ago.
    pub(crate) fn is_dying(&self, name: &str) -> bool {
        self.dying.contains_key(name)
    }
}

#[cfg(test)]
mod tests {
    use aws_sdk_sqs::config::{BehaviorVersion, Credentials, Region};
    use aws_sdk_sqs::{Client, Config};

    use super::*;

    #[tokio::test]
    async fn nothing_is_sent_to_a_queue_that_aws_may_still_be_deleting() {
        let config = Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new("us-east-1"))
            .credentials_provider(Credentials::new("dummy", "dummy", None, None, "test"))
            .endpoint_url("http://127.0.0.1:1");
        // Until its first request, a client is presumed to point at AWS.
        let directory = Directory::new(Arc::new(Api::new(&Client::from_conf(config.build()))));
        directory.known.insert("q".into(), Queue { name: "q".into(), url: "q".into() }).await;
        directory.note_deleted("q").await;
        assert_eq!(directory.recall("q").await.unwrap_err().kind(), ErrorKind::NotFound);
        assert!(directory.api.requests().is_empty());
    }
}
