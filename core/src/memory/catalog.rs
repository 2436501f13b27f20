//! The memory store's topology tables. A reconciler with no store has a set of its own.

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Clock;
use crate::Result;
use crate::store::{Catalog, Contents};
use crate::topology::Entry;

#[derive(Debug, Default)]
pub(crate) struct MemoryCatalog {
    namespaces: Mutex<HashMap<String, Namespace>>,
    clock: Clock,
}

#[derive(Debug, Default)]
struct Namespace {
    version: u64,
    entries: BTreeMap<(String, Option<String>), Entry>,
    state: Option<String>,
}

impl MemoryCatalog {
    fn with<T>(&self, namespace: &str, with: impl FnOnce(&mut Namespace) -> T) -> Result<T> {
        Ok(with(self.namespaces.lock().entry(namespace.to_owned()).or_default()))
    }
}

#[async_trait]
impl Catalog for MemoryCatalog {
    async fn version(&self, namespace: &str) -> Result<u64> {
        self.with(namespace, |tables| tables.version)
    }

    async fn read(&self, namespace: &str) -> Result<Contents> {
        self.with(namespace, |tables| Contents {
            version: tables.version,
            now: self.clock.at(Instant::now()),
            entries: tables.entries.values().cloned().collect(),
            state: tables.state.clone(),
        })
    }

    async fn declare(&self, namespace: &str, entries: &[Entry]) -> Result<()> {
        self.with(namespace, |tables| {
            tables.entries.extend(entries.iter().map(|entry| (entry.key(), entry.clone())));
            tables.version += 1;
        })
    }

    async fn record(&self, namespace: &str, version: u64, state: &str) -> Result<bool> {
        self.with(namespace, |tables| {
            let is_current = tables.version == version;
            if is_current {
                (tables.version, tables.state) = (version + 1, Some(state.to_owned()));
            }
            is_current
        })
    }
}
