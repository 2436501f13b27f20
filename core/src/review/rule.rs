//! What does a person's choice do to a record? A pure decision, from facts read under the record's locks.

use std::sync::Arc;
use std::time::Duration;

use super::{Discard, Replay};
use crate::store::{
    Action, Change, Decision, Facts, KeyChange, Ledger, LedgerChange, Place, Row, RowChange, State, Stored,
};
use crate::text::tidy;
use crate::{Message, Reason};

const MAX_NOTE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) enum Choice<'a> {
    Replay(&'a Replay),
    Discard(&'a Discard),
}

#[derive(Debug)]
pub(super) struct Order {
    pub(super) change: Change,
    pub(super) key: Option<KeyChange>,
    pub(super) decision: Decision,
}

/// `Ok(None)` if the record has left review since it was read; `Err` says why the choice is refused.
pub(super) fn decide(choice: Choice<'_>, stored: &Stored, facts: &Facts) -> Result<Option<Order>, String> {
    let Some(row) = facts.row.as_ref().filter(|row| row.state == State::Review) else { return Ok(None) };
    let reason = row.verdict.as_ref().map_or(Reason::Failed, |verdict| verdict.reason);
    let (skip_gap, note) = match choice {
        Choice::Replay(how) => (how.skip_gap, &how.note),
        Choice::Discard(how) => (how.skip_gap, &how.note),
    };

    let cursor = facts.line.cursor.unwrap_or_default();
    let number = row.place.and(stored.message.sequence).filter(|&number| number <= Message::MAX_SEQUENCE);
    let after_gap = number.is_some_and(|number| number > cursor);
    let is_head = facts.line.head.is_some_and(|head| head.identity == stored.subject.identity);
    if after_gap && skip_gap && !is_head {
        return Err("an earlier message of its key is waiting; decide that one first".into());
    }
    // A claim is this record's to clear only if this record's own run left it in doubt.
    let ran = matches!(
        reason,
        Reason::OutcomeUnknown
            | Reason::Failed
            | Reason::Panicked
            | Reason::DeadlineExceeded
            | Reason::DeliveryLimit
    );
    let cleared = match facts.ledger {
        Ledger::Claimed { remaining, .. } if ran && !remaining.is_zero() => {
            return Err("a worker holds a live claim on its effect; wait for that to end".into());
        }
        Ledger::Claimed { .. } if ran => LedgerChange::Clear,
        _ => LedgerChange::Keep,
    };

    let mut decision = Decision {
        id: stored.subject.id.clone(),
        action: Action::Replay,
        reason,
        skipped_gap: after_gap && skip_gap,
        note: note.as_ref().map(|note| tidy(note, MAX_NOTE_BYTES)),
        replaced_body: None,
        time: None,
    };
    let (change, cursor) = match choice {
        Choice::Replay(Replay { payload, .. }) => {
            let place = row.place.map(|place| Place { wake_at: None, ..place });
            let wait = Some(Duration::ZERO);
            let row =
                Row { state: State::Ready, attempts: 0, starts: 0, wait, lease: None, place, verdict: None };
            let corrected = payload.clone().map(|body| Arc::new(Message { body, ..stored.message.clone() }));
            decision.replaced_body = corrected.as_ref().map(|_| stored.message.body.to_vec());
            (
                Change { ledger: cleared, row: RowChange::Put(row, corrected) },
                number.filter(|_| decision.skipped_gap),
            )
        }
        Choice::Discard(_) if after_gap && !skip_gap => {
            return Err(format!("number {cursor} of its key has not come; skip the gap to give it up"));
        }
        Choice::Discard(Discard { applied, .. }) => {
            decision.action = if *applied { Action::DiscardApplied } else { Action::Discard };
            let unmarked = *applied && !matches!(facts.ledger, Ledger::Applied { .. });
            let ledger = if unmarked { LedgerChange::Apply } else { cleared };
            let tombstone = Row { state: State::Discarded, wait: None, place: None, ..row.clone() };
            let passed = number.filter(|&number| number >= cursor).map(|number| number + 1);
            (Change { ledger, row: RowChange::Put(tombstone, None) }, passed)
        }
    };
    let key = stored.subject.key.clone().map(|key| KeyChange { key, cursor, wake: true });
    Ok(Some(Order { change, key, decision }))
}
