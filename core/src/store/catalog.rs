//! Where a fleet keeps its topology: the entries that people declare, and what reconcilers made of them.

use std::fmt::Debug;

use async_trait::async_trait;
use jiff::Timestamp;

use crate::Result;
use crate::topology::Entry;

/// The topology tables of a store. Errors, hanging and cancelling are as for [`Store`](super::Store).
#[async_trait]
pub trait Catalog: Debug + Send + Sync + 'static {
    /// A number that starts at 0 and rises with each `declare` and `record`. Every process asks for it
    /// each second, so it is cheap.
    async fn version(&self, namespace: &str) -> Result<u64>;

    /// Everything about a namespace. The entries are no older than the version.
    async fn read(&self, namespace: &str) -> Result<Contents>;

    /// Adds the entries, all or none, replacing any with the same system, queue and kind.
    async fn declare(&self, namespace: &str, entries: &[Entry]) -> Result<()>;

    /// Replaces the state if the version is still `version`, and says whether it did.
    async fn record(&self, namespace: &str, version: u64, state: &str) -> Result<bool>;
}

/// What a [`Catalog`] holds for one namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    /// As in [`Catalog::version`].
    pub version: u64,
    /// The database's clock.
    pub now: Timestamp,
    /// The entries, unchecked: people write them by hand too.
    pub entries: Vec<Entry>,
    /// The text that was last recorded.
    pub state: Option<String>,
}
