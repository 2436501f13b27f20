//! What happens to this delivery? Pure decisions, from the facts that a transaction read under its locks.

use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use crate::handler::Effect;
use crate::store::{Change, Facts, Lease, Ledger, LedgerChange, Place, Row, RowChange, State, Subject};
use crate::{Failure, Message, Reason, Retry, Verdict};

/// A crash raises the count of everything that was prefetched, so the first two starts prove nothing.
/// After them a message is a suspect, and runs alone.
pub(super) const SUSPECT_AFTER: u32 = 2;
/// How often a copy looks whether another worker's live claim has ended.
const CLAIM_POLL: Duration = Duration::from_secs(1);
/// The shortest wait that a broker holds by itself.
const OUTAGE_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Policy {
    pub(super) retry: Retry,
    pub(super) delivery_limit: u32,
    pub(super) lease: Duration,
    pub(super) first_sequence: u64,
    pub(super) gap_wait: Duration,
    pub(super) owner: Option<String>,
}

/// What a worker knows of one delivery.
#[derive(Debug)]
pub(super) struct Case {
    pub(super) message: Arc<Message>,
    /// `None` if no handler takes it; `result` then says why.
    pub(super) effect: Option<Effect>,
    pub(super) attempts: u32,
    /// Starts that may have ended in a crash, not counting this one.
    pub(super) starts: u32,
    pub(super) start_recorded: bool,
    /// How long it has yet to wait, if it arrived before its time.
    pub(super) early: Option<Duration>,
    /// The lease on its row, if it came from the store.
    pub(super) row_token: Option<Uuid>,
    /// The token for its claim, if its handler is external.
    pub(super) claim_token: Option<Uuid>,
    pub(super) result: Option<Result<(), Failure>>,
}

/// How a delivery ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Applied,
    Duplicate {
        new_id: bool,
    },
    Retry,
    Review,
    /// A retry that costs no attempt.
    Waiting,
    /// Another worker has it now.
    Elsewhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    End(Outcome),
    Run,
    /// Commit the record of its start, and ask again.
    StartAlone,
}

#[derive(Debug)]
pub(super) struct Ruling {
    pub(super) next: Next,
    pub(super) change: Change,
    pub(super) cursor: Option<u64>,
}

/// What a failure leads to.
#[derive(Debug)]
pub(super) struct Sentence {
    pub(super) attempts: u32,
    /// `None` for review.
    pub(super) retry_after: Option<Duration>,
    pub(super) verdict: Verdict,
}

impl Policy {
    pub(super) fn verdict(&self, reason: Reason, error: &str) -> Verdict {
        Verdict::new(reason, error, self.owner.as_deref())
    }

    pub(super) fn sentence(&self, case: &Case, failure: &Failure) -> Sentence {
        if failure.is_outage {
            let verdict = self.verdict(failure.reason, &failure.to_string());
            return Sentence { attempts: case.attempts, retry_after: Some(OUTAGE_WAIT), verdict };
        }
        let attempts = case.attempts.saturating_add(case.effect.is_some().into());
        let (reason, retried) = match (failure.reason, case.effect) {
            (Reason::OutcomeUnknown, Some(Effect::External { idempotent: true })) => {
                (Reason::OutcomeUnknown, true)
            }
            (Reason::DeadlineExceeded, Some(Effect::External { idempotent: false })) => {
                (Reason::OutcomeUnknown, false)
            }
            (reason, _) => (reason, failure.is_temporary()),
        };
        let retry_after = self.retry.wait(attempts, &case.message.id).filter(|_| retried);
        Sentence { attempts, retry_after, verdict: self.verdict(reason, &failure.to_string()) }
    }

    /// The verdict on a suspect that has used up its starts.
    pub(super) fn conviction(&self, case: &Case) -> Option<Verdict> {
        let error = || format!("its worker died each time; it was started up to {} times", case.starts);
        (case.starts >= self.delivery_limit).then(|| self.verdict(Reason::DeliveryLimit, &error()))
    }
}

impl Ruling {
    /// The row that it writes, if any.
    pub(super) fn row(&self) -> Option<&Row> {
        if let RowChange::Put(row, _) = &self.change.row { Some(row) } else { None }
    }
}

impl Case {
    pub(super) fn is_suspect(&self) -> bool {
        self.starts >= SUSPECT_AFTER
    }

    pub(super) fn is_external(&self) -> bool {
        matches!(self.effect, Some(Effect::External { .. }))
    }
}

/// One case, laid beside its facts.
pub(super) struct Hearing<'a> {
    pub(super) policy: &'a Policy,
    pub(super) case: &'a Case,
    pub(super) subject: &'a Subject,
    pub(super) facts: &'a Facts,
    /// It is only to join its key's line, behind a message that has just begun to wait.
    pub(super) follower: bool,
}

impl Hearing<'_> {
    pub(super) fn rule(&self) -> Ruling {
        self.external_result()
            .or_else(|| self.someone_elses())
            .or_else(|| self.out_of_turn())
            .or_else(|| self.effect_taken())
            .unwrap_or_else(|| self.own_turn())
    }

    /// What the claimant saw outranks whatever others concluded from its silence.
    fn external_result(&self) -> Option<Ruling> {
        let result = self.case.result.as_ref().filter(|_| self.case.is_external())?;
        let discarded = self.facts.row.as_ref().is_some_and(|row| row.state == State::Discarded);
        match (result, &self.facts.ledger) {
            (Ok(()), Ledger::Applied { .. }) => None,
            (Ok(()), Ledger::Claimed { remaining, .. }) if !self.holds_claim() && !remaining.is_zero() => {
                None
            }
            (Ok(()), _) => Some(self.done(Outcome::Applied, LedgerChange::Apply)),
            (Err(failure), _) => (self.holds_claim() && !discarded).then(|| self.failed(failure)),
        }
    }

    /// A row speaks for its message: copies merge into it, and only its lease holder acts.
    fn someone_elses(&self) -> Option<Ruling> {
        let outcome = match (self.case.row_token, &self.facts.row) {
            (None, None) => return None,
            (None, Some(_)) => Outcome::Duplicate { new_id: false },
            (mine, Some(row)) if row.lease == mine => return None,
            (Some(_), _) => Outcome::Elsewhere,
        };
        Some(Ruling { next: Next::End(outcome), change: Change::default(), cursor: None })
    }

    fn out_of_turn(&self) -> Option<Ruling> {
        self.subject.key.as_ref()?;
        let (number, cursor) = (self.number(), self.cursor());
        let applied = matches!(self.facts.ledger, Ledger::Applied { .. });
        // A duplicate needs a turn only to move the cursor.
        if applied && number.is_none_or(|number| number < cursor) {
            return None;
        }
        if let Some(number) = number.filter(|&number| number < cursor) {
            let error = format!("number {number} has passed; the next is {cursor}");
            let row =
                Row { place: None, ..self.review_row(self.policy.verdict(Reason::StaleSequence, &error)) };
            return Some(self.put(Outcome::Review, row));
        }
        if self.follower || self.has_row_ahead() {
            return Some(self.put(Outcome::Waiting, self.waking_at(0, self.row(State::Behind, None))));
        }
        let number = number.filter(|&number| number > cursor)?;
        Some(if self.facts.row.as_ref().is_some_and(|row| row.state == State::Gap) {
            let error = format!("number {cursor} did not come, and {number} waits for it");
            let row = self.review_row(self.policy.verdict(Reason::SequenceGap, &error));
            self.put(Outcome::Review, self.waking_at(number, row))
        } else {
            self.put(
                Outcome::Waiting,
                self.waking_at(number, self.row(State::Gap, Some(self.policy.gap_wait))),
            )
        })
    }

    fn effect_taken(&self) -> Option<Ruling> {
        match &self.facts.ledger {
            Ledger::Free => None,
            Ledger::Applied { by } => {
                Some(self.done(Outcome::Duplicate { new_id: *by != self.subject.id }, LedgerChange::Keep))
            }
            Ledger::Claimed { .. } if self.holds_claim() => None,
            Ledger::Claimed { remaining, .. } if !remaining.is_zero() => {
                Some(self.put(Outcome::Waiting, self.row(State::Deferred, Some(CLAIM_POLL.min(*remaining)))))
            }
            Ledger::Claimed { .. } if self.case.effect == Some(Effect::External { idempotent: true }) => None,
            Ledger::Claimed { .. } => {
                let error = "a worker began this effect and did not report that it was done";
                Some(self.put(
                    Outcome::Review,
                    self.review_row(self.policy.verdict(Reason::OutcomeUnknown, error)),
                ))
            }
        }
    }

    fn own_turn(&self) -> Ruling {
        let Self { case, policy, .. } = self;
        let wait = |state, wait| self.put(Outcome::Waiting, self.row(state, Some(wait)));
        match (&case.result, case.effect) {
            _ if case.early.is_some() => wait(State::Delayed, case.early.unwrap_or_default()),
            // Its claim was cleared while it ran, so its failure is void.
            (Some(_), Some(Effect::External { .. })) => wait(State::Ready, Duration::ZERO),
            (Some(Err(failure)), _) => self.failed(failure),
            (Some(Ok(())), Some(Effect::Transactional)) => self.done(Outcome::Applied, LedgerChange::Apply),
            (Some(Ok(())), _) => self.done(Outcome::Applied, LedgerChange::Keep),
            (None, _) if !case.is_suspect() || case.start_recorded => {
                let claim = |token| LedgerChange::Claim(Lease { token, duration: policy.lease });
                let ledger = case.claim_token.map_or(LedgerChange::Keep, claim);
                Ruling { next: Next::Run, change: Change { ledger, row: RowChange::Keep }, cursor: None }
            }
            (None, _) if case.row_token.is_none() => wait(State::Isolated, Duration::ZERO),
            (None, _) => match policy.conviction(case) {
                Some(verdict) => self.put(Outcome::Review, self.review_row(verdict)),
                None => {
                    let row = self.row(State::Isolated, Some(policy.lease));
                    let row = Row { starts: case.starts + 1, lease: case.row_token, ..row };
                    Ruling { next: Next::StartAlone, ..self.put(Outcome::Waiting, row) }
                }
            },
        }
    }

    fn failed(&self, failure: &Failure) -> Ruling {
        let Sentence { attempts, retry_after, verdict } = self.policy.sentence(self.case, failure);
        let (outcome, state) =
            retry_after.map_or((Outcome::Review, State::Review), |_| (Outcome::Retry, State::Retry));
        let mut ruling =
            self.put(outcome, Row { attempts, verdict: Some(verdict), ..self.row(state, retry_after) });
        if self.case.is_external() {
            // Unless it is sure that nothing happened, no other message may take the effect as free.
            let in_doubt = LedgerChange::Claim(Lease { token: Uuid::nil(), duration: Duration::ZERO });
            let nothing_happened = failure.is_temporary() || failure.reason == Reason::Undecodable;
            ruling.change.ledger = if nothing_happened { LedgerChange::Clear } else { in_doubt };
        }
        ruling
    }

    fn done(&self, outcome: Outcome, ledger: LedgerChange) -> Ruling {
        let waiting = self.facts.row.as_ref().is_some_and(|row| row.state != State::Discarded);
        let row = if waiting { RowChange::Delete } else { RowChange::Keep };
        let cursor = self.number().filter(|&number| number == self.cursor()).map(|number| number + 1);
        Ruling { next: Next::End(outcome), change: Change { ledger, row }, cursor }
    }

    fn put(&self, outcome: Outcome, row: Row) -> Ruling {
        let message = self.facts.row.is_none().then(|| self.case.message.clone());
        // Waking and review read the cursor, and know nothing of `first_sequence`.
        let cursor = self.number().filter(|_| self.facts.line.cursor.is_none()).map(|_| self.cursor());
        let change = Change { ledger: LedgerChange::Keep, row: RowChange::Put(row, message) };
        Ruling { next: Next::End(outcome), change, cursor }
    }

    fn row(&self, state: State, wait: Option<Duration>) -> Row {
        let Case { attempts, starts, .. } = *self.case;
        let place = self.subject.key.as_ref().map(|_| Place { rank: self.rank(), wake_at: None });
        Row { state, attempts, starts, wait, lease: None, place, verdict: None }
    }

    fn review_row(&self, verdict: Verdict) -> Row {
        Row { verdict: Some(verdict), ..self.row(State::Review, None) }
    }

    fn waking_at(&self, cursor: u64, row: Row) -> Row {
        Row { place: Some(Place { rank: self.rank(), wake_at: Some(cursor) }), ..row }
    }

    fn holds_claim(&self) -> bool {
        matches!(self.facts.ledger, Ledger::Claimed { token, .. } if Some(token) == self.case.claim_token)
    }

    fn number(&self) -> Option<u64> {
        self.subject.key.as_ref().and(self.case.message.sequence).filter(|&n| n <= Message::MAX_SEQUENCE)
    }

    fn cursor(&self) -> u64 {
        self.facts.line.cursor.unwrap_or(self.policy.first_sequence)
    }

    fn place(&self) -> Option<Place> {
        self.facts.row.as_ref()?.place
    }

    /// A message with no number joins the end of the line.
    fn rank(&self) -> u64 {
        self.place().map(|place| place.rank).or(self.number()).unwrap_or(self.facts.line.last_rank)
    }

    fn has_row_ahead(&self) -> bool {
        let head = self.facts.line.head.filter(|head| head.identity != self.subject.identity);
        head.is_some_and(|head| self.place().is_some() || head.rank <= self.rank())
    }
}
