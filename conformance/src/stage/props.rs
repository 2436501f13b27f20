//! Everything that a scenario has made, so that it is removed however the scenario ends.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use onceq::backend::{Address, Backend};
use onceq::{Bus, Queue};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::{Database, Script, Worker};
use crate::Control;
use crate::dialect::{Dialect, rabbit};
use crate::faults::{Cable, Proxy};
use crate::site::Site;

/// How long one step of cleaning up may take.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Props {
    pub site: Arc<Site>,
    pub namespace: String,
    pub script: Arc<Script>,
    pub notes: Mutex<Vec<String>>,
    pub bare: Mutex<Option<String>>,
    /// Between the workers and the broker, in a scenario that cuts.
    pub cable: Cable,
    pub(super) proxies: Mutex<Vec<Proxy>>,
    pub(super) workers: Mutex<Vec<Worker>>,
    pub(super) database: Mutex<Option<Database>>,
    /// The broker, while it is down.
    pub(super) killed: Mutex<Option<Arc<dyn Control>>>,
    addresses: Mutex<Vec<Address>>,
    connections: Mutex<Vec<Arc<dyn Backend>>>,
    unfinished: TaskTracker,
}

impl Props {
    pub(crate) fn new(site: Arc<Site>) -> Arc<Self> {
        Arc::new(Self {
            site,
            namespace: fresh_namespace(),
            script: Arc::default(),
            notes: Mutex::default(),
            bare: Mutex::default(),
            cable: Cable::default(),
            proxies: Mutex::default(),
            workers: Mutex::default(),
            database: Mutex::default(),
            killed: Mutex::default(),
            addresses: Mutex::default(),
            connections: Mutex::default(),
            unfinished: TaskTracker::new(),
        })
    }

    /// Marks a queue for deletion, before anyone makes it.
    pub(crate) fn will_make(&self, address: Address) {
        self.addresses.lock().push(address);
    }

    /// A connection that no other scenario shares.
    pub(crate) async fn connect(&self, url: &str) -> Result<Bus> {
        let backend = self.site.kit.connector.connect(url.parse()?).await?;
        self.connections.lock().push(backend.clone());
        Ok(Bus::new(backend, &self.namespace)?)
    }

    pub(crate) async fn open(&self, bus: &Bus, name: &str, ordered: bool) -> Result<Queue> {
        self.will_make(Address::new(&self.namespace, name)?.with_order(ordered));
        let (bus, name) = (bus.clone(), name.to_owned());
        let open =
            async move { if ordered { bus.ordered_queue(&name).await } else { bus.queue(&name).await } };
        Ok(self.to_the_end(open).await??)
    }

    /// Runs `work` even if the scenario is cancelled. A creation that was abandoned could still land
    /// after its deletion.
    pub(crate) async fn to_the_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        Ok(self.unfinished.spawn(work).await?)
    }

    /// Workers go first, because they would make their queues again.
    pub(crate) async fn dismiss_workers(&self) {
        let workers = self.workers.lock().clone();
        join_all(workers.iter().map(Worker::end)).await;
    }

    pub(super) async fn revive_broker(&self) -> Result<()> {
        let Some(control) = self.killed.lock().take() else { return Ok(()) };
        control.start().await
    }

    /// Returns what could not be removed.
    pub(crate) async fn strike(&self) -> Vec<String> {
        self.dismiss_workers().await;
        self.proxies.lock().clear();
        self.unfinished.close();
        self.unfinished.wait().await;
        let mut results = vec![self.revive_broker().await];
        let connections = std::mem::take(&mut *self.connections.lock());
        join_all(connections.iter().map(|backend| backend.close())).await;
        let addresses = std::mem::take(&mut *self.addresses.lock());
        for address in &addresses {
            results.push(bounded(async { Ok(self.site.backend.delete(address).await?) }).await);
        }
        // A reconciler's canary has a namespace of its own.
        let namespaces: BTreeSet<_> = addresses.iter().map(Address::namespace).collect();
        for namespace in namespaces.into_iter().filter(|_| self.site.dialect == Dialect::Rabbit) {
            results.push(bounded(rabbit::sweep(&self.site.target.url, namespace)).await);
        }
        let database = self.database.lock().take();
        if let Some(database) = database {
            results.push(bounded(database.remove()).await);
        }
        let left = |error| format!("not all of {} could be removed: {error:#}", self.namespace);
        results.into_iter().filter_map(Result::err).map(left).collect()
    }
}

pub(super) fn fresh_namespace() -> String {
    format!("conformance-{}", &uuid::Uuid::new_v4().simple().to_string()[..12])
}

async fn bounded(step: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(PATIENCE, step).await.map_err(|_| anyhow!("the server does not answer"))?
}
