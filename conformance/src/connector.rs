//! How a URL becomes a backend, in the suite and in its worker processes.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use onceq::backend::{Backend, ServerUrl};

/// An async function from a URL to a backend, such as [`onceq::connect_backend`].
pub trait Connector: Send + Sync + 'static {
    /// Opens a connection of its own, which the suite closes.
    fn connect(&self, url: ServerUrl) -> BoxFuture<'static, onceq::Result<Arc<dyn Backend>>>;
}

impl<F, Fut> Connector for F
where
    F: Fn(ServerUrl) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = onceq::Result<Arc<dyn Backend>>> + Send + 'static,
{
    fn connect(&self, url: ServerUrl) -> BoxFuture<'static, onceq::Result<Arc<dyn Backend>>> {
        self(url).boxed()
    }
}
