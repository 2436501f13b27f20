//! A task and a bench that the tests share.

use std::sync::Arc;
use std::time::Duration;

use onceq_core::backend::{Backend, Counts, Intake, Part};
use onceq_core::memory::{MemoryBroker, MemoryStore};
use onceq_core::store::{Store, Subject, Transaction, Uuid};
use onceq_core::{Bus, Consumer, Failure, Process, Queue, Review, Task, Tx};
use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};

pub(crate) const QUIET: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) account: String,
    pub(crate) number: u64,
}

impl Task for Change {
    const KIND: &str = "account.change";
    const SCHEMA: &str = "1";

    fn effect_key(&self) -> String {
        format!("{}{}", self.account, self.number)
    }

    fn sequence_key(&self) -> Option<String> {
        Some(self.account.clone())
    }

    fn sequence(&self) -> Option<u64> {
        Some(self.number)
    }
}

pub(crate) fn change(account: &str, number: u64) -> Change {
    Change { account: account.into(), number }
}

pub(crate) async fn apply(change: Change, tx: &mut Tx<MemoryStore>) -> Result<(), Failure> {
    tx.connection().write(change.effect_key());
    Ok(())
}

#[derive(Clone)]
pub(crate) struct Bench {
    pub(crate) queue: Queue,
    pub(crate) store: MemoryStore,
}

impl Bench {
    pub(crate) async fn new(ordered: bool) -> Self {
        Self::on(Arc::new(MemoryBroker::default()), ordered).await
    }

    pub(crate) async fn on(backend: Arc<dyn Backend>, ordered: bool) -> Self {
        let bus = Bus::new(backend, "test").unwrap();
        let queue = if ordered { bus.ordered_queue("changes").await } else { bus.queue("changes").await };
        Self { queue: queue.unwrap(), store: MemoryStore::default() }
    }

    pub(crate) async fn publish(&self, changes: &[(&str, u64)]) {
        for (account, number) in changes {
            self.queue.publish(&change(account, *number)).await.unwrap();
        }
    }

    /// Locks an effect, as the transaction of a frozen worker does, until the result is dropped.
    pub(crate) async fn lock(&self, effect_key: &str) -> Box<dyn Transaction> {
        let subject =
            Subject { identity: Uuid::nil(), id: String::new(), effect_key: effect_key.into(), key: None };
        self.store.open(&self.queue.address().qualified(), &[subject], 1000 * QUIET).await.unwrap().0
    }

    pub(crate) async fn counts(&self) -> Counts {
        self.queue.bus().backend().count(self.queue.address()).await.unwrap()
    }

    /// Delivers all that is ready to two consumers that die, which makes suspects of it.
    pub(crate) async fn crash_twice(&self) {
        let (max_messages, max_bytes) = (usize::MAX, usize::MAX);
        let intake =
            Intake { part: Part::Main, max_messages, max_bytes, lease: QUIET, waits_on_broker: false };
        for _ in 0..2 {
            let subscription = self.queue.bus().backend().subscribe(self.queue.address(), &intake).await;
            subscription.unwrap().receive(max_messages).await.unwrap();
        }
    }

    pub(crate) fn review(&self) -> Review {
        self.queue.review().store(self.store.clone())
    }

    pub(crate) fn plain(&self) -> Consumer {
        self.queue.consumer().process(Process::default())
    }

    pub(crate) fn stored(&self) -> Consumer<MemoryStore> {
        self.plain().store(self.store.clone())
    }
}

/// Makes a property test the same on every run.
pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 500,
        ..ProptestConfig::default()
    }
}
