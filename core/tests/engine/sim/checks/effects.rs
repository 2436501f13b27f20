//! Nothing is lost, no effect happens twice, and a discarded message stays discarded.

use super::{Check, Moment, Promise, ensure};
use crate::sim::history::{Event, What};
use crate::sim::plan::Kind;

pub(super) fn check(now: Moment<'_>, event: &Event) -> Check {
    if now.lets_go(event) {
        ensure(!now.is_discarded(), Promise::DiscardIsFinal, || "it was discarded".into())?;
    }
    match event.what {
        What::Applied => {
            let earlier: usize =
                now.same_effect().map(|other| other.count(|what| *what == What::Applied)).sum();
            let repeats = match now.spec.kind {
                Kind::Tx | Kind::TxBatch => 0,
                // Each decision may be the operator's word that the effect has not happened.
                Kind::External => now.same_effect().map(Moment::decisions).sum(),
                Kind::Plain | Kind::Batch | Kind::Idempotent => usize::MAX,
            };
            ensure(earlier <= repeats, Promise::NoEffectTwice, || format!("it had happened {earlier} times"))
        }
        What::Echoed => ensure(now.has(What::Applied), Promise::NoEffectTwice, || {
            "a follow-up left a transaction that did not commit".into()
        }),
        _ => Ok(()),
    }
}

pub(super) fn at_end(end: Moment<'_>) -> Check {
    ensure(end.effect_happened() || end.is_discarded(), Promise::NothingLost, || {
        "it was neither applied nor discarded".into()
    })?;
    let owes_echo = end.spec.kind.is_transactional() && end.has(What::Applied);
    ensure(!owes_echo || end.has(What::Echoed), Promise::NothingLost, || "its follow-up never came".into())
}
