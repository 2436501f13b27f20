//! A process's copy of the routes. The catalogue is read in the background, so publishing neither asks
//! the database nor waits for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use moka::future::Cache;
use moka::ops::compute::Op;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::model::by_queue;
use super::state::{Phase, Record, State};
use crate::backend::{Address, CancellationToken};
use crate::store::{Catalog, Contents};
use crate::{Error, ErrorKind, Result};

/// Routes are read again this often, even if their version seems the same.
pub const ROUTE_TTL: Duration = Duration::from_secs(10);
/// How soon a process hears of another's change.
const VERSION_CHECK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Routes {
    namespace: String,
    catalog: Mutex<Option<Arc<dyn Catalog>>>,
    /// The table while it may be trusted, with the catalogue that it came from.
    fresh: Cache<(), (Arc<dyn Catalog>, Arc<Table>)>,
    /// Outlives its time in the cache, for as long as the database is away.
    last: Mutex<Option<Arc<Table>>>,
    watching: Once,
    closed: CancellationToken,
}

/// The queues and open routes of one namespace.
#[derive(Debug, Default)]
pub(crate) struct Table {
    version: u64,
    queues: BTreeMap<String, (Address, Phase)>,
    subscribers: HashMap<String, Arc<Vec<Address>>>,
}

impl Routes {
    pub(crate) fn new(namespace: &str, closed: CancellationToken) -> Arc<Self> {
        let (catalog, last) = Default::default();
        let (namespace, fresh) = (namespace.to_owned(), Cache::builder().time_to_live(ROUTE_TTL).build());
        Arc::new(Self { namespace, catalog, fresh, last, watching: Once::new(), closed })
    }

    pub(crate) fn follow(&self, catalog: Arc<dyn Catalog>) {
        *self.catalog.lock() = Some(catalog);
    }

    /// Falls back on a store's catalogue, which is not read until routes are needed.
    pub(crate) fn offer(&self, catalog: Option<Arc<dyn Catalog>>) {
        let mut followed = self.catalog.lock();
        *followed = followed.take().or(catalog);
    }

    pub(crate) fn no_catalog() -> Error {
        Error::invalid("this store has no tables for a topology")
    }

    pub(crate) fn last(&self) -> Option<Arc<Table>> {
        self.last.lock().clone()
    }

    /// The last known table, or `None` if there is no catalogue. Only the first call reads it.
    pub(crate) async fn table(self: &Arc<Self>) -> Result<Option<Arc<Table>>> {
        match self.last() {
            None => self.refresh().await,
            known => Ok(known),
        }
    }

    /// The table as it is now.
    pub(crate) async fn refresh(self: &Arc<Self>) -> Result<Option<Arc<Table>>> {
        if self.catalog.lock().is_none() {
            return Ok(None);
        }
        self.watching.call_once(|| {
            tokio::spawn(self.closed.clone().run_until_cancelled_owned(watch(Arc::downgrade(self))));
        });
        // The cache runs one of these at a time, so an older table never replaces a newer one.
        let renew = self.fresh.entry(()).and_try_compute_with(|cached| async {
            let Some(catalog) = self.catalog.lock().clone() else { return Ok(Op::Nop) };
            if let Some((source, table)) = cached.map(moka::Entry::into_value)
                && Arc::ptr_eq(&source, &catalog)
                && catalog.version(&self.namespace).await? == table.version
            {
                return Ok(Op::Nop);
            }
            let table = Arc::new(Table::new(&self.namespace, &catalog.read(&self.namespace).await?)?);
            *self.last.lock() = Some(table.clone());
            Ok(Op::Put((catalog, table)))
        });
        Box::pin(renew).await.map_err(|error: Error| error.context("cannot read the routes"))?;
        Ok(self.last())
    }
}

// Boxed, because `refresh` and this each start the other.
fn watch(routes: Weak<Routes>) -> futures_util::future::BoxFuture<'static, ()> {
    Box::pin(async move {
        let mut failing = false;
        loop {
            sleep(VERSION_CHECK).await;
            let Some(routes) = routes.upgrade() else { return };
            let error = routes.refresh().await.err();
            if let Some(error) = error.as_ref().filter(|_| !failing) {
                tracing::warn!(%error, "publishing goes on with the last known routes");
            }
            failing = error.is_some();
        }
    })
}

/// Groups that share a topic all read its one copy, which is sent in order if any of them needs that.
fn subscribe(queues: &mut Vec<Address>, new: Address) {
    let shared = new.existing.as_ref().and_then(|topic| {
        queues.iter_mut().find(|old| old.existing.as_ref().is_some_and(|old| old.name == topic.name))
    });
    match shared {
        Some(old) if new.ordered && !old.ordered => *old = new,
        Some(_) => {}
        None => queues.push(new),
    }
}

impl Table {
    pub(crate) fn new(namespace: &str, contents: &Contents) -> Result<Self> {
        let (state, (wanted, _)) = (State::decode(contents.state.as_deref())?, by_queue(&contents.entries));
        let mut table = Self { version: contents.version, ..Self::default() };
        for name in state.queues.keys().chain(wanted.keys().filter(|name| !state.queues.contains_key(*name)))
        {
            let Some(record) = Record::current(wanted.get(name), state.queues.get(name)) else { continue };
            let address = record.address(namespace, name)?;
            for kind in record.kinds {
                subscribe(Arc::make_mut(table.subscribers.entry(kind).or_default()), address.clone());
            }
            table.queues.insert(name.clone(), (address, record.phase));
        }
        Ok(table)
    }

    /// The queues that get a copy of `kind`: at least one.
    pub(crate) fn subscribers(&self, kind: &str) -> Result<&Arc<Vec<Address>>> {
        self.subscribers.get(kind).ok_or_else(|| {
            let why =
                format!("nobody subscribes to {kind:?}; declare a subscription, and apply the topology");
            Error::new(ErrorKind::NotFound, why)
        })
    }

    /// Where the queue `name` lives, if it is declared. One that was removed is an error.
    pub(crate) fn address(&self, name: &str) -> Result<Option<&Address>> {
        match self.queues.get(name) {
            Some((_, Phase::Deleting { .. } | Phase::Removed)) => {
                let why = format!("queue {name:?} was removed from the topology; declare it again to use it");
                Err(Error::new(ErrorKind::NotFound, why))
            }
            known => Ok(known.map(|(address, _)| address)),
        }
    }

    pub(crate) fn is_leaving(&self, name: &str) -> bool {
        self.queues.get(name).is_some_and(|(_, phase)| !matches!(phase, Phase::Pending | Phase::Active))
    }

    /// Every queue that was not removed.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.queues.values().filter(|(_, phase)| *phase != Phase::Removed).map(|(address, _)| address)
    }
}
