//! The state of the connections between a scenario's workers and a server, and a backend that obeys it
//! where there is no network to cut.

use std::sync::Arc;

use async_trait::async_trait;
use onceq::backend::{Address, Backend, Incoming, Intake, Part, Settlement, Subscription};
use onceq::{Error, Message, Result};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{BrokerTap, Tapped};

/// It holds the fate of the connections that are made now, or nothing while it is cut.
#[derive(Clone, Debug)]
pub(crate) struct Cable(Arc<Mutex<Option<Fate>>>);

#[derive(Clone, Debug, Default)]
pub(super) struct Fate {
    pub cut: CancellationToken,
    pub silenced: CancellationToken,
}

impl Default for Cable {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Some(Fate::default()))))
    }
}

impl Cable {
    /// Ends every connection, and refuses new ones.
    pub(crate) fn cut(&self) {
        self.0.lock().take().inspect(|fate| fate.cut.cancel());
    }

    pub(crate) fn mend(&self) {
        self.0.lock().get_or_insert_default();
    }

    /// Every connection stays open and carries nothing more. New ones work.
    pub(crate) fn silence(&self) {
        self.0.lock().replace(Fate::default()).inspect(|fate| fate.silenced.cancel());
    }

    /// `backend`, which is in this process, as if it were at the other end.
    pub(crate) fn lead_to(&self, backend: Arc<dyn Backend>) -> Arc<dyn Backend> {
        Arc::new(Tapped(Severable { backend, cable: self.clone() }))
    }

    pub(super) fn connect(&self) -> Option<Fate> {
        self.0.lock().clone()
    }
}

#[derive(Debug)]
struct Severable {
    backend: Arc<dyn Backend>,
    cable: Cable,
}

#[derive(Debug)]
struct SeverableSubscription {
    inner: Arc<dyn Subscription>,
    cut: CancellationToken,
}

fn severed() -> Error {
    Error::unavailable("the connection is cut")
}

#[async_trait]
impl BrokerTap for Severable {
    fn inner(&self) -> &dyn Backend {
        &*self.backend
    }

    async fn publish(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        match self.cable.connect() {
            Some(_) => self.backend.publish(queue, part, batch).await,
            None => vec![Err(severed()); batch.len()],
        }
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        let cut = self.cable.connect().ok_or_else(severed)?.cut;
        Ok(Arc::new(SeverableSubscription { inner: self.backend.subscribe(queue, intake).await?, cut }))
    }
}

impl SeverableSubscription {
    async fn unless_cut<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.cut.run_until_cancelled(call).await.unwrap_or_else(|| Err(severed()))
    }
}

#[async_trait]
impl Subscription for SeverableSubscription {
    async fn receive(&self, max: usize) -> Result<Vec<Incoming>> {
        self.unless_cut(self.inner.receive(max)).await
    }

    async fn settle(&self, batch: &[(u64, Settlement)]) -> Result<()> {
        self.unless_cut(self.inner.settle(batch)).await
    }

    async fn renew(&self) -> Result<()> {
        self.unless_cut(self.inner.renew()).await
    }

    /// A broker that sees a connection end takes its messages back, so this call always goes through.
    async fn close(&self) -> Result<()> {
        self.inner.close().await
    }
}
