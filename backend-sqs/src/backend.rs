//! The public type, which hands each call of the backend trait to the module that does it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_sqs::Client;
use onceq_core::backend::{
    Address, Backend, Capabilities, Counting, Counts, Intake, Part, ServerUrl, Subscription, Survey,
};
use onceq_core::{Error, ErrorKind, Message, Result};

use crate::api::Api;
use crate::directory::Directory;
use crate::subscription::Subscriptions;
use crate::topology::{RETENTION, Topology};
use crate::{batch, connect, names, publish, wire};

/// A connection to Amazon SQS, or to an endpoint that speaks its protocol.
pub struct Sqs {
    api: Arc<Api>,
    directory: Arc<Directory>,
    topology: Topology,
    /// The SDK does not say where a client points, so that is learned from its first request.
    presumed: Capabilities,
    observed: OnceLock<Capabilities>,
    subscriptions: Subscriptions,
}

impl Sqs {
    /// Connects to `sqs://[KEY:SECRET@][REGION][?endpoint=URL]`. What the URL leaves out comes from the
    /// standard AWS chain. It fails if the endpoint does not answer or the credentials are refused.
    pub async fn connect(url: ServerUrl) -> Result<Self> {
        let doing = format!("cannot connect to {url}");
        let sqs = Self::from_client(connect::client(url).await?);
        connect::probe(&sqs.api).await.map_err(|error| error.context(doing))?;
        Ok(sqs)
    }

    /// Uses the credentials, region, endpoint, retry policy and HTTP client of `client`, with onceq's own
    /// time-outs. It makes no request.
    pub fn from_client(client: Client) -> Self {
        let api = Arc::new(Api::new(&client));
        let directory = Arc::new(Directory::new(api.clone()));
        Self {
            topology: Topology::new(api.clone(), directory.clone()),
            api,
            directory,
            presumed: capabilities("the SQS endpoint of the caller's client".into()),
            observed: OnceLock::new(),
            subscriptions: Subscriptions::new(),
        }
    }

    /// How many requests were sent so far, resends included, by action, such as `SendMessageBatch`.
    pub fn requests(&self) -> BTreeMap<String, u64> {
        self.api.requests()
    }

    fn ensure_open(&self) -> Result<()> {
        if self.subscriptions.is_closed() {
            return Err(Error::new(ErrorKind::Closed, "the connection to SQS was closed"));
        }
        Ok(())
    }
}

fn capabilities(server: String) -> Capabilities {
    Capabilities {
        broker: "sqs",
        server,
        counting: Counting::Approximate,
        delays: true,
        // Any entry of a batch can fail while those after it succeed.
        prefix_publish: false,
        publish_batch: batch::MAX_ENTRIES * batch::OVERLAP,
        // Each call overlaps its own requests. More slots would only make the batches emptier.
        publish_slots: 2,
        max_message_bytes: wire::MAX_BYTES,
        retention: Some(Duration::from_secs(RETENTION)),
    }
}

#[async_trait]
impl Backend for Sqs {
    fn capabilities(&self) -> &Capabilities {
        match self.api.endpoint() {
            Some(endpoint) => self.observed.get_or_init(|| capabilities(endpoint.to_string())),
            None => &self.presumed,
        }
    }

    fn physical_names(&self, queue: &Address, part: Part) -> Vec<String> {
        vec![names::physical(queue, part)]
    }

    fn check(&self, message: &Message) -> Result<()> {
        wire::check(message)
    }

    async fn publish(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        let target = async {
            self.ensure_open()?;
            self.directory.recall(&names::usable(queue, part)?).await
        };
        match target.await {
            Ok(target) => publish::send(&self.api, &target, part, batch).await,
            Err(error) => vec![Err(error); batch.len()],
        }
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        self.ensure_open()?;
        let name = names::usable(queue, intake.part)?;
        if intake.waits_on_broker && !queue.ordered && names::is_fifo(&name) {
            return Err(Error::invalid(format!(
                "{name} is a FIFO queue, which cannot delay a message for a retry: give its consumer a store"
            )));
        }
        let source = self.directory.require(&name).await?;
        Ok(self.subscriptions.start(self.api.clone(), source, intake))
    }

    async fn exists(&self, queue: &Address) -> Result<bool> {
        self.ensure_open()?;
        Ok(self.directory.find(&names::physical(queue, Part::Main)).await?.is_some())
    }

    async fn create(&self, queue: &Address) -> Result<()> {
        self.ensure_open()?;
        self.topology.create(queue).await
    }

    async fn survey(&self, queues: &[Address]) -> Result<Vec<Survey>> {
        self.ensure_open()?;
        self.topology.survey(queues).await
    }

    async fn list(&self, namespace: &str) -> Result<Vec<String>> {
        self.ensure_open()?;
        match self.directory.list(Some(namespace.into())).await {
            Err(error) if error.kind() == ErrorKind::Denied => Ok(Vec::new()),
            listed => Ok(listed?.into_iter().map(|queue| queue.name).collect()),
        }
    }

    async fn count(&self, queue: &Address) -> Result<Counts> {
        self.ensure_open()?;
        self.topology.count(queue).await
    }

    async fn delete(&self, queue: &Address) -> Result<()> {
        self.ensure_open()?;
        self.topology.delete(queue).await
    }

    async fn close(&self) {
        self.subscriptions.close().await;
    }
}

impl fmt::Debug for Sqs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sqs").field("server", &self.capabilities().server).finish_non_exhaustive()
    }
}
