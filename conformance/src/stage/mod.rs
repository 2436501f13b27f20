//! The stage of one scenario: a namespace, a store and workers of its own, and the words that scenarios
//! are written in.

mod acts;
mod bare;
mod crew;
mod database;
mod mail;
mod props;
mod script;
mod waits;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use onceq::backend::{Address, Capabilities};
use onceq::{Bus, Queue, Review, Select};
use parking_lot::Mutex;

pub(crate) use crew::Worker;
pub(crate) use database::{Database, PostgresServer, StoreKind};
pub(crate) use mail::{errand, ids, numbered};
pub(crate) use props::Props;
pub(crate) use script::Script;
pub(crate) use waits::Stall;

use crate::dialect::{Dialect, Feature};
use crate::history::{Event, Step};
use crate::scenario::{Kept, Scenario, emulated, native};
use crate::site::Site;
use crate::{BrokerFindings, checker};

/// Clones share everything.
#[derive(Clone)]
pub(crate) struct Stage {
    pub site: Arc<Site>,
    pub bus: Bus,
    /// The queue that the scenario is about.
    pub queue: Queue,
    pub database: Option<Database>,
    pub props: Arc<Props>,
    script: Arc<Script>,
    /// Where workers find the broker.
    broker_url: String,
    kills: bool,
    queues: Arc<Mutex<Vec<Queue>>>,
}

impl Stage {
    /// Whatever it makes is in `props`, even if it fails or is cancelled.
    pub(crate) async fn set(
        props: Arc<Props>,
        scenario: &Scenario,
        store: Option<StoreKind>,
    ) -> Result<Self> {
        let site = props.site.clone();
        let broker_url = crew::broker_url(&props, scenario).await?;
        let bus = Bus::new(site.backend.clone(), &props.namespace)?;
        let queue = props.open(&bus, "work", scenario.ordered).await?;
        let database = match store {
            Some(kind) => Some(Database::create(kind, &props).await.context("cannot set up the store")?),
            None => None,
        };
        let (script, queues) = (props.script.clone(), Arc::new(Mutex::new(vec![queue.clone()])));
        Ok(Self { site, bus, queue, database, props, script, broker_url, kills: scenario.kills, queues })
    }

    /// Lets every confirmed message end, stops the workers, and reads what is really in review.
    pub(crate) async fn finish(&self) -> Result<()> {
        let settled = self.until(|history| {
            let waiting = checker::unfinished(history, Step::Parked);
            waiting.first().map_or(Ok(()), |message| Err(format!("{} to end", message.id)))
        });
        settled.await?;
        self.stop_all().await
    }

    /// Adds to the history what only the store and the broker can tell.
    pub(crate) async fn take_stock(&self) -> Result<()> {
        self.read_effects().await?;
        let queues = self.queues.lock().clone();
        for queue in queues {
            if !self.script.read(|history| history.every(Step::Parked).any(|it| it.queue == queue.name())) {
                continue;
            }
            for record in self.review_of(&queue).list(&Select::all()).await? {
                let reason = record.reason.as_str();
                self.script.record(Event::new(queue.name(), &record.message.id, Step::InReview, reason));
            }
        }
        Ok(())
    }

    /// One more unordered queue.
    pub(crate) async fn open(&self, name: &str) -> Result<Queue> {
        let queue = self.props.open(&self.bus, name, false).await?;
        self.queues.lock().push(queue.clone());
        Ok(queue)
    }

    /// The same stage, about another of its queues.
    pub(crate) fn on(&self, queue: &Queue) -> Self {
        Self { queue: queue.clone(), ..self.clone() }
    }

    /// The same stage, whose new workers have no store.
    pub(crate) fn without_store(&self) -> Self {
        Self { database: None, ..self.clone() }
    }

    /// The same stage, which publishes through another connection.
    pub(crate) async fn through(&self, bus: Bus) -> Result<Self> {
        Ok(Self { queue: bus.queue(self.queue.name()).await?, bus, ..self.clone() })
    }

    pub(crate) fn address(&self) -> &Address {
        self.queue.address()
    }

    pub(crate) fn capabilities(&self) -> &Capabilities {
        self.bus.capabilities()
    }

    pub(crate) fn dialect(&self) -> Dialect {
        self.site.dialect
    }

    pub(crate) fn store(&self) -> Result<&Database> {
        self.database.as_ref().context("the scenario needs a store")
    }

    pub(crate) fn review(&self) -> Review {
        self.review_of(&self.queue)
    }

    fn review_of(&self, queue: &Queue) -> Review {
        self.database.iter().fold(queue.review(), |review, database| review.store(database.store()))
    }

    /// Native, unless the backend is known to stand in for the broker.
    pub(crate) fn by_the_broker(&self, feature: Feature, how: impl Into<String>) -> Result<Kept> {
        self.dialect().stand_in(feature).map_or_else(|| native(how), emulated)
    }

    /// Says where waits are kept. The `broker/delay` scenario tries the capability that this rests on.
    pub(crate) fn by_waiting(&self) -> Result<Kept> {
        if self.database.is_some() {
            emulated("the wait is a row in the store")
        } else if self.capabilities().delays {
            self.by_the_broker(Feature::Delay, "the broker holds the message back")
        } else {
            emulated("the broker has no delay, so the message waits in a worker, unacknowledged")
        }
    }

    /// Keeps an observation for the report.
    pub(crate) fn note(&self, observation: impl Into<String>) {
        self.props.notes.lock().push(observation.into());
    }

    /// Keeps what the backend did with no engine above it.
    pub(crate) fn bare(&self, observation: impl Into<String>) {
        *self.props.bare.lock() = Some(observation.into());
    }

    pub(crate) fn measure(&self, write: impl FnOnce(&mut BrokerFindings)) {
        write(&mut self.site.findings.lock());
    }

    /// Since the scenario began.
    pub(crate) fn now(&self) -> Duration {
        self.script.now()
    }
}
