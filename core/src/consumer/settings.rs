//! A consumer's settings, their defaults, and the check that they can keep the contract.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::rule::{Policy, SUSPECT_AFTER};
use super::{Monitor, Process};
use crate::backend::{Intake, Part};
use crate::foreign::Adapter;
use crate::handler::{Effect, Handler, Middleware};
use crate::store::Store;
use crate::{Error, Queue, Record, Result, Retry};

pub(crate) const DEADLINE: Duration = Duration::from_secs(300);
/// Long enough to outlast a pause or a failover, short enough that a crash is a hiccup.
pub(crate) const LEASE: Duration = Duration::from_secs(15);
/// A backend may buffer as much again.
pub(crate) const MAX_BYTES: usize = 32 << 20;

pub(super) struct Settings {
    pub(super) queue: Queue,
    pub(super) store: Option<Arc<dyn Store>>,
    pub(super) handlers: Vec<Handler>,
    pub(super) middleware: Vec<Middleware>,
    pub(super) on_review: Option<Box<dyn Fn(Record) -> BoxFuture<'static, ()> + Send + Sync>>,
    pub(super) adapters: Vec<Adapter>,
    pub(super) policy: Policy,
    pub(super) concurrency: usize,
    pub(super) max_in_flight: Option<usize>,
    pub(super) max_bytes: usize,
    pub(super) batch_size: usize,
    pub(super) group_commit: bool,
    pub(super) deadline: Duration,
    pub(super) grace: Duration,
    pub(super) process: Process,
    pub(super) monitor: Monitor,
}

impl Settings {
    pub(super) fn new(queue: Queue) -> Self {
        let policy = Policy {
            retry: Retry::default(),
            delivery_limit: 5,
            lease: LEASE,
            first_sequence: 1,
            gap_wait: Duration::from_secs(300),
            owner: None,
        };
        Self {
            monitor: Monitor::new(&queue),
            queue,
            store: None,
            handlers: Vec::new(),
            middleware: Vec::new(),
            on_review: None,
            adapters: Vec::new(),
            policy,
            concurrency: 16,
            max_in_flight: None,
            max_bytes: MAX_BYTES,
            batch_size: 256,
            group_commit: false,
            deadline: DEADLINE,
            // With the closing that follows, inside the 30 seconds that Kubernetes allows.
            grace: Duration::from_secs(20),
            process: Process::current(),
        }
    }

    pub(super) fn max_in_flight(&self) -> usize {
        // Half of it is in batches that are under way, while the other half arrives.
        let gathers = self.group_commit || self.handlers.iter().any(|handler| handler.batch);
        let for_batches = if gathers { self.batch_size.saturating_mul(8) } else { 0 };
        self.max_in_flight.unwrap_or(self.concurrency.max(for_batches).max(1024))
    }

    pub(super) fn intake(&self, part: Part) -> Intake {
        let max_messages = if part == Part::Main { self.max_in_flight() } else { 1 };
        let (max_bytes, lease) = (self.max_bytes, self.policy.lease);
        Intake { part, max_messages, max_bytes, lease, waits_on_broker: self.store.is_none() }
    }

    pub(super) fn has_handler(&self, effect: Effect) -> bool {
        self.handlers.iter().any(|handler| handler.effect == effect)
    }

    pub(super) fn check(&self) -> Result<()> {
        let refuse =
            |why: &str| Err(Error::invalid(format!("cannot consume {:?}: {why}", self.queue.name())));
        let counts = [
            ("concurrency", self.concurrency),
            ("max_in_flight", self.max_in_flight()),
            ("max_bytes", self.max_bytes),
            ("batch_size", self.batch_size),
            ("max_attempts", self.policy.retry.max_attempts as usize),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            return refuse(&format!("{name} must be at least 1"));
        }
        for (index, handler) in self.handlers.iter().enumerate() {
            if self.handlers[..index].iter().any(|earlier| earlier.route == handler.route) {
                let (kind, schema) = handler.route.unwrap_or(("every kind", "any"));
                return refuse(&format!("two handlers take {kind}, schema {schema}"));
            }
        }
        if self.handlers.is_empty() {
            refuse("it has no handler, so every message would go to review")
        } else if self.concurrency > 100_000 {
            refuse("concurrency must be at most 100,000")
        } else if self.policy.delivery_limit <= SUSPECT_AFTER {
            refuse("the delivery limit must be at least 3: only a third start is made alone, and can convict")
        } else if self.policy.lease < Duration::from_secs(1) {
            refuse("the lease must be at least one second")
        } else if self.queue.is_ordered() && self.has_handler(Effect::Plain) {
            refuse("an ordered queue needs a store, and transactional or external handlers")
        } else {
            Ok(())
        }
    }
}
