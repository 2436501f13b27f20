//! What a seed draws before anything runs: the broker, the consumers, the messages and the faults.

use std::time::Duration;

use fastrand::Rng;
use onceq_core::backend::Counting;

pub(super) const LEASE: Duration = Duration::from_secs(2);
pub(super) const DEADLINE: Duration = Duration::from_secs(6);
pub(super) const GAP_WAIT: Duration = Duration::from_secs(3);
/// Faults strike for this long.
pub(super) const STORM: Duration = Duration::from_secs(30);

/// The handler that takes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    Batch,
    Tx,
    TxBatch,
    External,
    Idempotent,
}

impl Kind {
    pub(super) const NAMES: [&str; 6] = ["plain", "batch", "tx", "tx-batch", "external", "idempotent"];
    const ALL: [Self; 6] =
        [Self::Plain, Self::Batch, Self::Tx, Self::TxBatch, Self::External, Self::Idempotent];

    pub(super) fn is_plain(self) -> bool {
        matches!(self, Self::Plain | Self::Batch)
    }

    pub(super) fn is_transactional(self) -> bool {
        matches!(self, Self::Tx | Self::TxBatch)
    }

    pub(super) fn is_external(self) -> bool {
        matches!(self, Self::External | Self::Idempotent)
    }

    pub(super) fn is_batch(self) -> bool {
        matches!(self, Self::Batch | Self::TxBatch)
    }
}

/// What a message does to its handler, until the operator mends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Script {
    Works,
    /// Takes longer than a lease.
    Dawdles,
    /// Fails temporarily in this many attempts.
    Flaky(u32),
    Fails,
    /// Swallows the error of a statement, so that its transaction cannot commit.
    Spoils,
    /// Times out, with or without its effect.
    Unsure,
    Panics,
    Hangs,
    Kills,
    /// Its body does not decode.
    Garbled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    Crash,
    Freeze,
    Stop,
    BrokerOutage,
    StoreOutage,
    FailedPublish,
    LostConfirm,
    Duplicate,
    LostAck,
    BrokenLink,
    FailedOpen,
    FailedCommit,
    LostCommitReply,
    FailedStoreCall,
    Deadlock,
    HandlerOutage,
}

impl Fault {
    /// Each fault with its usual chance at each opportunity.
    pub(super) const CHANCES: [(Self, f64); 16] = [
        (Self::Crash, 0.004),
        (Self::Freeze, 0.003),
        (Self::Stop, 0.002),
        (Self::BrokerOutage, 0.001),
        (Self::StoreOutage, 0.001),
        (Self::FailedPublish, 0.06),
        (Self::LostConfirm, 0.06),
        (Self::Duplicate, 0.08),
        (Self::LostAck, 0.06),
        (Self::BrokenLink, 0.02),
        (Self::FailedOpen, 0.06),
        (Self::FailedCommit, 0.06),
        (Self::LostCommitReply, 0.06),
        (Self::FailedStoreCall, 0.02),
        (Self::Deadlock, 0.05),
        (Self::HandlerOutage, 0.05),
    ];
}

/// A promise that the wrappers break on purpose, to show that a check notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sabotage {
    ConfirmWithoutStoring,
    ForgetTheLedger,
    HideTheLine,
    HideTombstones,
    CutWaitsShort,
    ForgetStarts,
    InflateStarts,
    DeliverTooMany,
    SplitTheProcess,
    ReverseTheOutbox,
    NeverWake,
}

/// One message. Its index in [`Plan::messages`] is its id and its body.
#[derive(Clone, Debug)]
pub(super) struct Spec {
    pub(super) kind: Kind,
    pub(super) script: Script,
    pub(super) effect: usize,
    pub(super) key: Option<usize>,
    pub(super) number: Option<u64>,
    pub(super) delay: Duration,
}

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) ordered: bool,
    pub(super) stored: bool,
    pub(super) counting: Counting,
    pub(super) delays: bool,
    pub(super) prefix_publish: bool,
    pub(super) workers: usize,
    pub(super) consumers_per_worker: usize,
    pub(super) concurrency: usize,
    pub(super) window: usize,
    pub(super) batch_size: usize,
    pub(super) group_commit: bool,
    pub(super) delivery_limit: u32,
    pub(super) retry_waits: Vec<Duration>,
    pub(super) grace: Duration,
    /// Only some strike in each world, so that no kind of fault always hides the work of another.
    pub(super) faults: Vec<(Fault, f64)>,
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) settings: Settings,
    /// In the order of publishing.
    pub(super) messages: Vec<Spec>,
    pub(super) sabotage: Option<Sabotage>,
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Plan {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        let ordered = rng.bool();
        let (share, force) =
            (pick(rng, &[0.0, 0.2, 0.2, 0.5, 0.5, 0.5, 1.0]), pick(rng, &[0.3, 1.0, 1.0, 3.0]));
        let faults = Fault::CHANCES.into_iter().filter(|_| rng.f64() < share);
        let faults = faults.map(|(fault, chance)| (fault, chance * force)).collect();
        let settings = Settings {
            ordered,
            stored: ordered || rng.u8(..5) < 3,
            counting: pick(rng, &[Counting::Exact, Counting::FlagOnly]),
            delays: rng.u8(..4) > 0,
            prefix_publish: rng.bool(),
            workers: rng.usize(1..=3),
            consumers_per_worker: pick(rng, &[1, 1, 2]),
            concurrency: pick(rng, &[1, 2, 4]),
            window: pick(rng, &[1, 2, 5, 16, 64]),
            batch_size: pick(rng, &[2, 8]),
            group_commit: rng.bool(),
            delivery_limit: rng.u32(3..=5),
            retry_waits: (0..rng.u8(..4))
                .map(|_| Duration::from_millis(pick(rng, &[0, 300, 1500, 5200])))
                .collect(),
            grace: Duration::from_millis(pick(rng, &[10, 1000, 8000])),
            faults,
        };
        Self { messages: draw_messages(rng, &settings), settings, sabotage: None }
    }
}

impl Settings {
    pub(super) fn max_attempts(&self) -> u32 {
        self.retry_waits.len() as u32 + 1
    }
}

fn draw_messages(rng: &mut Rng, settings: &Settings) -> Vec<Spec> {
    let allowed = &Kind::ALL[if settings.ordered { 2 } else { 0 }..if settings.stored { 6 } else { 2 }];
    let kinds: Vec<_> = (0..rng.u8(1..=3)).map(|_| pick(rng, allowed)).collect();
    // For each key, the share of its messages that have a number, and the last one given.
    let mut keys: Vec<_> = (0..rng.u8(1..=5)).map(|_| (pick(rng, &[0.0, 0.6, 1.0]), 0)).collect();
    let trouble = pick(rng, &[0.05, 0.2, 0.4]);
    let mut messages = Vec::new();
    for effect in 0..rng.usize(5..40) {
        let key = (rng.u8(..10) > 0).then(|| rng.usize(..keys.len()));
        let numbered = key.map(|key| &mut keys[key]).filter(|(share, _)| rng.f64() < *share);
        let number = numbered.map(|(_, last)| {
            // Now and then a number is used again, or left out.
            *last = (*last + pick(rng, &[0, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1])).max(1);
            *last
        });
        let delay = Duration::from_millis(if rng.u8(..10) == 0 { rng.u64(..7000) } else { 0 });
        let script = if rng.f64() < trouble { draw_trouble(rng) } else { Script::Works };
        let spec = Spec { kind: pick(rng, &kinds), script, effect, key, number, delay };
        // A repeated request has the same effect under a new id.
        messages.extend(std::iter::repeat_n(spec, if rng.u8(..10) == 0 { 2 } else { 1 }));
    }
    for _ in 0..rng.usize(..=messages.len() / 3) {
        let late = rng.usize(..messages.len());
        let end = rng.usize(late..messages.len());
        messages[late..=end].rotate_left(1);
    }
    messages
}

fn draw_trouble(rng: &mut Rng) -> Script {
    use Script::*;
    pick(
        rng,
        &[
            Dawdles,
            Flaky(1),
            Flaky(1),
            Flaky(2),
            Flaky(9),
            Fails,
            Spoils,
            Unsure,
            Panics,
            Hangs,
            Kills,
            Kills,
            Garbled,
        ],
    )
}
