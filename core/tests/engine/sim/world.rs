//! What all processes share, and one process: its steps are where faults strike.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use onceq_core::backend::CancellationToken;
use onceq_core::memory::{MemoryBroker, MemoryStore};
use onceq_core::{Bytes, Error, Message, Result};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::history::{Event, What};
use super::plan::{Fault, Plan, STORM, Sabotage, pick};

/// Far more than any world needs. A loop that never waits would stop the clock, so time cannot end it.
const MOST_STEPS: usize = 1_000_000;

pub(super) struct World {
    pub(super) plan: Plan,
    pub(super) broker: MemoryBroker,
    pub(super) store: MemoryStore,
    pub(super) history: Mutex<Vec<Event>>,
    /// The messages whose script no longer holds.
    pub(super) mended: Mutex<BTreeSet<usize>>,
    pub(super) over: CancellationToken,
    began: Instant,
    state: Mutex<State>,
}

struct State {
    rng: Rng,
    steps: usize,
    last_number: usize,
    outage_ends: BTreeMap<Fault, Instant>,
    /// What processes held when they vanished. The store gives it up only after its patience.
    abandoned: Vec<Box<dyn Any + Send>>,
}

impl World {
    /// `edit` may change the plan that the seed draws.
    pub(super) fn new(seed: u64, edit: impl FnOnce(&mut Plan)) -> Arc<Self> {
        let mut rng = Rng::with_seed(seed);
        let mut plan = Plan::draw(&mut rng);
        edit(&mut plan);
        let (broker, store, history, mended, over) = Default::default();
        let state =
            State { rng, steps: 0, last_number: 0, outage_ends: BTreeMap::new(), abandoned: Vec::new() };
        Arc::new(Self {
            plan,
            broker,
            store,
            history,
            mended,
            over,
            began: Instant::now(),
            state: state.into(),
        })
    }

    pub(super) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        pick(&mut self.state.lock().rng, choices)
    }

    pub(super) fn chance(&self, chance: f64) -> bool {
        self.state.lock().rng.f64() < chance
    }

    pub(super) fn millis(&self, choices: &[u64]) -> Duration {
        Duration::from_millis(self.pick(choices))
    }

    pub(super) fn next_number(&self) -> usize {
        let mut state = self.state.lock();
        state.last_number += 1;
        state.last_number
    }

    pub(super) fn is_stormy(&self) -> bool {
        self.began.elapsed() < STORM
    }

    pub(super) fn begin(&self, outage: Fault, length: Duration) {
        self.state.lock().outage_ends.insert(outage, Instant::now() + length);
    }

    pub(super) fn steps(&self) -> usize {
        self.state.lock().steps
    }

    pub(super) fn node(self: &Arc<Self>, mortal: bool) -> Arc<Node> {
        Arc::new(Node {
            world: self.clone(),
            number: self.next_number(),
            mortal,
            vanishes: self.chance(0.3),
            dead: CancellationToken::new(),
            stop: self.over.child_token(),
            thaws: Mutex::new(Instant::now()),
        })
    }
}

pub(super) fn id(message: usize) -> String {
    format!("m{message}")
}

pub(super) fn index(id: &str) -> usize {
    id[1..].parse().unwrap()
}

pub(super) fn body(message: usize) -> Bytes {
    message.to_string().into()
}

/// One life of a process.
pub(super) struct Node {
    pub(super) world: Arc<World>,
    number: usize,
    /// Whether it may be crashed, frozen and stopped.
    mortal: bool,
    /// When it dies, the servers are not told that its connections are gone.
    pub(super) vanishes: bool,
    pub(super) dead: CancellationToken,
    pub(super) stop: CancellationToken,
    thaws: Mutex<Instant>,
}

impl Node {
    pub(super) fn log(&self, message: impl Into<Option<usize>>, what: What) {
        let event =
            Event { time: self.world.began.elapsed(), node: self.number, message: message.into(), what };
        self.world.history.lock().push(event);
    }

    pub(super) fn log_about(&self, message: &Message, what: What) {
        self.log(index(&message.id), what);
    }

    pub(super) fn sabotages(&self, sabotage: Sabotage) -> bool {
        self.world.plan.sabotage == Some(sabotage)
    }

    pub(super) fn strikes(&self, fault: Fault) -> bool {
        let world = &self.world;
        let chance = world.plan.settings.faults.iter().find(|(known, _)| *known == fault);
        let strikes = chance.is_some_and(|(_, chance)| world.is_stormy() && world.chance(*chance));
        if strikes {
            self.log(None, What::Fault(fault));
        }
        strikes
    }

    /// Comes before and after all that the process does to the world. Time passes, and a frozen or dead
    /// process gets no further.
    pub(super) async fn step(&self) {
        let world = &self.world;
        let steps = {
            let mut state = world.state.lock();
            state.steps += 1;
            state.steps
        };
        if steps > MOST_STEPS {
            self.dead.cancel();
        } else if steps == MOST_STEPS {
            self.log(None, What::Broke("a hot loop".into()));
        }
        match world.pick(&[0, 0, 0, 0, 1, 1, 2, 3, 40]) {
            0 => {}
            1 => tokio::task::yield_now().await,
            millis => sleep(Duration::from_millis(millis)).await,
        }
        self.awake().await;
        if self.mortal {
            if self.strikes(Fault::Crash) {
                self.dead.cancel();
            } else if self.strikes(Fault::Freeze) {
                let thaws = Instant::now() + world.millis(&[500, 1900, 2500, 5000, 9000, 20_000, 65_000]);
                *self.thaws.lock() = thaws;
                self.log(None, What::FrozenUntil(thaws - world.began));
            } else if self.strikes(Fault::Stop) {
                self.stop.cancel();
            }
            self.awake().await;
        }
    }

    async fn awake(&self) {
        while let Some(thaws) = { Some(*self.thaws.lock()).filter(|thaws| *thaws > Instant::now()) } {
            sleep_until(thaws).await;
        }
        if self.dead.is_cancelled() {
            pending().await
        }
    }

    /// The step before a call to a server. It fails during that server's `outage`.
    pub(super) async fn reach(&self, outage: Fault) -> Result<()> {
        self.step().await;
        let world = &self.world;
        if self.strikes(outage) {
            world.begin(outage, world.millis(&[300, 1500, 4000, 12_000, 35_000]));
            if outage == Fault::BrokerOutage && world.chance(0.5) {
                world.broker.drop_connections();
            }
        }
        let is_down = world.state.lock().outage_ends.get(&outage).is_some_and(|end| *end > Instant::now());
        if is_down { Err(Error::unavailable("an outage")) } else { Ok(()) }
    }

    pub(super) fn fail_on(&self, fault: Fault) -> Result<()> {
        if self.strikes(fault) { Err(Error::unavailable(format!("{fault:?}"))) } else { Ok(()) }
    }

    pub(super) fn abandon(&self, held: impl Any + Send) {
        self.world.state.lock().abandoned.push(Box::new(held));
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.number)
    }
}
