//! A key's messages take effect in order, and their follow-ups arrive in the order of the commits.

use onceq_core::Reason;
use onceq_core::backend::Part;

use super::{Check, Moment, Promise, ensure};
use crate::sim::history::{Event, What};

pub(super) fn check(now: Moment<'_>, event: &Event) -> Check {
    if event.what == What::Echoed {
        let committed = now.first(What::Applied);
        let overtaken = now.same_key().find(|other| {
            other.spec.kind.is_transactional()
                && other.first(What::Applied).is_some_and(|at| Some(at) < committed)
                && !other.has(What::Echoed)
        });
        return none_overtaken(overtaken, Promise::OutboxOrder);
    }
    if !now.plan.settings.ordered || now.spec.key.is_none() || !now.lets_go(event) {
        return Ok(());
    }
    if let Some(number) = now.spec.number {
        let missing = (1..number).find(|&earlier| !now.has_passed(earlier));
        ensure(missing.is_none(), Promise::KeyOrder, || format!("number {missing:?} had not passed"))?;
        // An external call that was already claimed cannot be called back by skipping its number.
        let raced = now.spec.kind.is_external() && now.was_skipped(number);
        let later = now.same_key().find(|other| {
            other.spec.number >= Some(number)
                && other.spec.effect != now.spec.effect
                && other.has(What::Applied)
        });
        ensure(raced || later.is_none(), Promise::KeyOrder, || "its number had passed".into())?;
    }
    let overtaken = now.same_key().find(|&other| now.must_follow(other) && !other.is_out_of_the_way());
    none_overtaken(overtaken, Promise::KeyOrder)
}

fn none_overtaken(overtaken: Option<Moment<'_>>, promise: Promise) -> Check {
    overtaken.map_or(Ok(()), |other| Err((promise, format!("it overtook m{}", other.message))))
}

impl Moment<'_> {
    fn same_key(self) -> impl Iterator<Item = Self> {
        self.all(|other| other.key == self.spec.key)
    }

    fn arrival(self) -> usize {
        self.first(What::Arrived(Part::Main)).unwrap_or(usize::MAX)
    }

    /// Arrival decides, unless both have numbers, or `other` has none and waits behind a higher one.
    fn must_follow(self, other: Self) -> bool {
        let behind_higher = || {
            self.same_key()
                .any(|ahead| ahead.spec.number > self.spec.number && ahead.arrival() < other.arrival())
        };
        other.arrival() < self.arrival()
            && (self.spec.number.is_none() || (other.spec.number.is_none() && !behind_higher()))
    }

    fn is_out_of_the_way(self) -> bool {
        let stale = |what: &What| matches!(what, What::Reviewed { reason: Reason::StaleSequence, .. });
        self.effect_happened() || self.is_discarded() || self.count(stale) > 0
    }

    /// Whether this number of its key was applied, discarded or skipped.
    pub(super) fn has_passed(self, number: u64) -> bool {
        let used = |other: Self| {
            other.spec.number == Some(number) && (other.has(What::Applied) || other.is_discarded())
        };
        self.same_key().any(used) || self.was_skipped(number)
    }

    fn was_skipped(self, number: u64) -> bool {
        let skip = |what: &What| matches!(what, What::Decided { skipped_gap: true, .. });
        self.same_key().any(|other| other.spec.number > Some(number) && other.count(skip) > 0)
    }
}
