//! What a transaction reads about a message under its locks, and what it writes.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::{Decision, Lease, OutboxEntry};
use crate::message::is_usable_key;
use crate::{Error, Message, Result, Verdict};

/// A message as the store indexes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    /// Names its waiting row, with the queue.
    pub identity: Uuid,
    /// The message's id.
    pub id: String,
    /// Names its ledger row, with the queue.
    pub effect_key: String,
    /// Its sequence key, on an ordered queue.
    pub key: Option<String>,
}

impl Subject {
    /// Even a message whose envelope no store could index gets a subject, so that it reaches review.
    pub(crate) fn of(message: &Message, identity: Uuid, ordered: bool) -> Self {
        let effect_key = &message.effect_key;
        Self {
            identity,
            id: indexed_id(&message.id),
            effect_key: if is_usable_key(effect_key) {
                effect_key.clone()
            } else {
                format!("onceq:{identity}")
            },
            key: message.usable_sequence_key().filter(|_| ordered).map(Into::into),
        }
    }
}

pub(crate) fn indexed_id(id: &str) -> String {
    id[..id.floor_char_boundary(Message::MAX_NAME_BYTES)].replace('\0', "?")
}

/// Everything that decides what happens to a message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    /// Its effect.
    pub ledger: Ledger,
    /// Its own waiting row.
    pub row: Option<Row>,
    /// Its key; the default if it has none, or the key is new.
    pub line: Line,
}

/// What the ledger says of an effect.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ledger {
    /// It has not happened.
    #[default]
    Free,
    /// It has happened.
    Applied {
        /// The id of the message that applied it.
        by: String,
    },
    /// An external handler began it.
    Claimed {
        /// The claimant's token.
        token: Uuid,
        /// Zero once the claim has expired: the outcome is then unknown.
        remaining: Duration,
    },
}

/// A key's cursor and its line: the rows that have a [`Place`], by rank and then by position.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// The sequence number to apply next, once one was stored.
    pub cursor: Option<u64>,
    /// The first row.
    pub head: Option<Head>,
    /// The highest rank, or 0 if the line is empty.
    pub last_rank: u64,
}

/// The first row of a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// Its identity.
    pub identity: Uuid,
    /// Its rank.
    pub rank: u64,
}

/// A waiting message's state. A store also gives each row a position when it is first put, rising in
/// the order of the subjects and of the transactions on its key, and never changes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// What it waits for.
    pub state: State,
    /// Calls of the handler that ended in a failure.
    pub attempts: u32,
    /// Starts that may have ended in a crash.
    pub starts: u32,
    /// How long until it is due; zero if it is. `None` if time alone will not make it so.
    pub wait: Option<Duration>,
    /// The token of the worker that took it.
    pub lease: Option<Uuid>,
    /// Where it stands in its subject's key's line. Without one it holds up nothing.
    pub place: Option<Place>,
    /// Why it is, or was, in review; for a retry, the last error.
    pub verdict: Option<Verdict>,
}

/// A row's place in its key's line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Lower ranks go first.
    pub rank: u64,
    /// It wakes once it is the head and the cursor, 0 if unset, is at least this.
    pub wake_at: Option<u64>,
}

/// What a row waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A worker.
    Ready,
    /// The time that its publisher set.
    Delayed,
    /// Its next attempt.
    Retry,
    /// The end of another worker's claim on its effect.
    Deferred,
    /// A turn to run alone.
    Isolated,
    /// An earlier message of its key.
    Behind,
    /// A missing sequence number.
    Gap,
    /// A person.
    Review,
    /// Nothing: it is a tombstone, which keeps late copies from running.
    Discarded,
}

impl State {
    const NAMES: [(Self, &str); 9] = [
        (Self::Ready, "ready"),
        (Self::Delayed, "delayed"),
        (Self::Retry, "retry"),
        (Self::Deferred, "deferred"),
        (Self::Isolated, "isolated"),
        (Self::Behind, "behind"),
        (Self::Gap, "gap"),
        (Self::Review, "review"),
        (Self::Discarded, "discarded"),
    ];

    /// The name in stores.
    pub fn as_str(self) -> &'static str {
        Self::NAMES[self as usize].1
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::NAMES.into_iter().find(|(_, known)| *known == name);
        found.map(|(state, _)| state).ok_or_else(|| Error::invalid(format!("unknown row state {name:?}")))
    }
}

/// Everything that one transaction writes, in this order.
#[derive(Debug, Default)]
pub struct Changes {
    /// One for each subject, in order.
    pub subjects: Vec<Change>,
    /// At most one for each key.
    pub keys: Vec<KeyChange>,
    /// Follow-up messages.
    pub outbox: Vec<OutboxEntry>,
    /// What a person decided.
    pub decisions: Vec<Decision>,
}

/// What changes for one subject.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Change {
    /// Its effect's ledger row.
    pub ledger: LedgerChange,
    /// Its waiting row.
    pub row: RowChange,
}

/// A change to the ledger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LedgerChange {
    /// It stays as it was read: a free effect stays free.
    #[default]
    Keep,
    /// It is applied, by the subject's id.
    Apply,
    /// It is claimed, by the subject's id. A duration of zero records an unknown outcome.
    Claim(Lease),
    /// It is free.
    Clear,
}

/// A change to a waiting row.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum RowChange {
    /// It stays as it is, or absent.
    #[default]
    Keep,
    /// It is made or replaced, with no deliveries. The position stays, and so does the stored message
    /// unless one is given; one is always given for a new row.
    Put(Row, Option<Arc<Message>>),
    /// It goes.
    Delete,
}

/// A change to a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyChange {
    /// The sequence key.
    pub key: String,
    /// The new cursor, if it moves.
    pub cursor: Option<u64>,
    /// Whether to wake the head, after all other changes, if its [`Place::wake_at`] is reached. A woken
    /// row is [`State::Ready`] and due now, with no lease, no `wake_at` and no deliveries.
    pub wake: bool,
}
