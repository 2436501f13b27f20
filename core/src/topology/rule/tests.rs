//! Plays one queue's life at random, with reconcilers that may die between any two writes.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const GRACE: Duration = Duration::from_secs(20);

/// What happens before and during one cycle.
#[derive(Clone, Debug)]
struct Turn {
    /// A new value for the entry's `remove`.
    remove: Option<bool>,
    lost: bool,
    busy: bool,
    seconds: u64,
    /// Of the three: record, act, record.
    stages: usize,
}

fn turn() -> impl Strategy<Value = Turn> {
    let remove = prop::option::weighted(0.15, prop::bool::weighted(0.7));
    let stages = prop::sample::select(&[0, 1, 2, 3, 3, 3, 3][..]);
    (remove, prop::bool::weighted(0.05), prop::bool::weighted(0.2), 0..15u64, stages)
        .prop_map(|(remove, lost, busy, seconds, stages)| Turn { remove, lost, busy, seconds, stages })
}

#[derive(Default)]
struct World {
    now: Timestamp,
    remove: bool,
    exists: bool,
    record: Option<Record>,
    last_routed: Timestamp,
    empty_counts: u32,
}

impl World {
    fn play(&mut self, turn: &Turn) {
        self.now += Duration::from_secs(turn.seconds);
        self.remove = turn.remove.unwrap_or(self.remove);
        self.exists &= !turn.lost;
        let wanted = Wanted { kinds: [(Some("kind".into()), !self.remove)].into(), ..Wanted::default() };
        let terms = Terms { now: self.now, grace: GRACE, may_change: true };
        let record = Record::current(Some(&wanted), self.record.as_ref()).unwrap();
        let load =
            if turn.busy { Load::Busy("busy".into()) } else { Load::Empty { staleness: Duration::ZERO } };
        let missing = if self.exists { Vec::new() } else { vec!["queue".into()] };
        let seen = Seen {
            survey: Survey { missing, drift: Vec::new() },
            has_main: self.exists,
            has_own_part: self.exists,
            load: terms.needs_count(&record).then_some(load),
            ..Seen::default()
        };
        let (known, was_routed) = (self.record.as_ref() == Some(&record), self.is_routed());
        let step = decide("queue", Some(&wanted), record, known, &seen, &terms);
        if was_routed {
            self.last_routed = self.now;
        }
        if turn.stages == 0 {
            return;
        }
        self.empty_counts =
            if matches!(seen.load, Some(Load::Empty { .. })) { self.empty_counts + 1 } else { 0 };
        self.record = step.before.or(self.record.take());
        assert!(was_routed || !self.is_routed(), "a route opens before the broker is touched");
        if step.action == Some(Action::Delete) {
            assert!(self.remove && !self.is_routed() && self.empty_counts >= 2);
            assert!(self.now >= self.last_routed + GRACE);
        }
        if turn.stages >= 2 {
            self.exists = step.action.map_or(self.exists, |action| action == Action::Create);
        }
        if turn.stages == 3 {
            self.record = step.after.or(self.record.take());
            assert!(self.exists || !self.is_routed(), "a route leads nowhere");
        }
    }

    fn is_routed(&self) -> bool {
        self.record.as_ref().is_some_and(|record| !record.kinds.is_empty())
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_queue_goes_only_when_safe_and_ends_as_declared(turns in prop::collection::vec(turn(), 0..80)) {
        let mut world = World::default();
        turns.iter().for_each(|turn| world.play(turn));
        let calm = Turn { remove: None, lost: false, busy: false, seconds: 60, stages: 3 };
        (0..6).for_each(|_| world.play(&calm));
        prop_assert_eq!((world.exists, world.is_routed()), (!world.remove, !world.remove));
    }
}
