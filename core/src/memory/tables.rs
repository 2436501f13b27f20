//! One queue's tables in the memory store, as plain state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use uuid::Uuid;

use crate::Message;
use crate::store::{
    Backlog, Change, Decision, Due, DueRow, Facts, Head, Hold, KeyChange, Lease, Ledger, LedgerChange, Line,
    Place, Pruned, Row, RowChange, State, Subject,
};

#[derive(Debug, Default)]
pub(super) struct Tables {
    pub(super) ledger: BTreeMap<String, Effect>,
    /// By position.
    pub(super) waiting: BTreeMap<u64, Waiting>,
    pub(super) decisions: Vec<Decision>,
    positions: BTreeMap<Uuid, u64>,
    last_position: u64,
    due: BTreeSet<(Instant, u64)>,
    /// Each key's ranks and positions.
    lines: BTreeMap<String, BTreeSet<(u64, u64)>>,
    cursors: BTreeMap<String, u64>,
}

#[derive(Debug)]
pub(super) struct Effect {
    pub(super) by: String,
    pub(super) time: Instant,
    /// Its token and its expiry.
    pub(super) claim: Option<(Uuid, Instant)>,
}

#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) subject: Subject,
    pub(super) message: Arc<Message>,
    pub(super) since: Instant,
    row: Row,
    due: Option<Instant>,
    deliveries: u32,
}

impl Waiting {
    pub(super) fn row(&self) -> Row {
        Row { wait: self.due.map(until), ..self.row.clone() }
    }

    fn place(&self) -> Option<(&String, Place)> {
        self.subject.key.as_ref().zip(self.row.place)
    }
}

pub(super) fn until(instant: Instant) -> Duration {
    instant.saturating_duration_since(Instant::now())
}

impl Tables {
    pub(super) fn facts(&self, subject: &Subject) -> Facts {
        let ledger = match self.ledger.get(&subject.effect_key) {
            None => Ledger::Free,
            Some(Effect { by, claim: None, .. }) => Ledger::Applied { by: by.clone() },
            Some(Effect { claim: Some((token, end)), .. }) => {
                Ledger::Claimed { token: *token, remaining: until(*end) }
            }
        };
        let line = subject.key.as_ref().map(|key| {
            let line = self.lines.get(key);
            let head = |&(rank, position)| Head { identity: self.waiting[&position].subject.identity, rank };
            let last_rank = line.and_then(BTreeSet::last).map_or(0, |(rank, _)| *rank);
            Line {
                cursor: self.cursors.get(key).copied(),
                head: line.and_then(BTreeSet::first).map(head),
                last_rank,
            }
        });
        let row = self.positions.get(&subject.identity).map(|position| self.waiting[position].row());
        Facts { ledger, row, line: line.unwrap_or_default() }
    }

    pub(super) fn write(&mut self, subject: Subject, change: Change) {
        let now = Instant::now();
        let effect = |claim| Effect { by: subject.id.clone(), time: now, claim };
        match change.ledger {
            LedgerChange::Keep => None,
            LedgerChange::Apply => self.ledger.insert(subject.effect_key.clone(), effect(None)),
            LedgerChange::Claim(Lease { token, duration }) => {
                self.ledger.insert(subject.effect_key.clone(), effect(Some((token, now + duration))))
            }
            LedgerChange::Clear => self.ledger.remove(&subject.effect_key),
        };
        if change.row == RowChange::Keep {
            return;
        }
        let position = self.positions.get(&subject.identity).copied();
        let old = position.and_then(|position| self.remove(position));
        if let RowChange::Put(row, message) = change.row
            && let Some(message) = message.or(old.map(|old| old.message))
        {
            self.last_position += 1;
            let due = row.wait.map(|wait| now + wait);
            let waiting = Waiting { subject, message, since: now, row, due, deliveries: 0 };
            self.insert(position.unwrap_or(self.last_position), waiting);
        }
    }

    pub(super) fn write_key(&mut self, KeyChange { key, cursor, wake }: KeyChange) {
        self.cursors.extend(cursor.map(|cursor| (key.clone(), cursor)));
        let Some(&(rank, head)) = self.lines.get(&key).and_then(BTreeSet::first).filter(|_| wake) else {
            return;
        };
        let cursor = self.cursors.get(&key).copied().unwrap_or_default();
        self.update(head, |waiting| {
            if waiting.row.place.and_then(|place| place.wake_at).is_some_and(|at| at <= cursor) {
                let place = Some(Place { rank, wake_at: None });
                waiting.row = Row { state: State::Ready, lease: None, place, ..waiting.row.clone() };
                (waiting.due, waiting.deliveries) = (Some(Instant::now()), 0);
            }
        });
    }

    pub(super) fn take_due(&mut self, lease: Lease, max_rows: usize, max_bytes: usize) -> Due {
        let (now, mut rows, mut bytes) = (Instant::now(), Vec::new(), 0);
        let is_due = |(due, _): &&(Instant, u64)| *due <= now;
        let due: Vec<_> =
            self.due.iter().take_while(is_due).take(max_rows).map(|(_, position)| *position).collect();
        for position in due {
            if bytes > max_bytes {
                break;
            }
            self.update(position, |waiting| {
                (waiting.row.lease, waiting.due) = (Some(lease.token), Some(now + lease.duration));
                waiting.deliveries += 1;
                bytes += waiting.message.footprint();
                let (identity, message) = (waiting.subject.identity, Message::clone(&waiting.message));
                rows.push(DueRow { identity, row: waiting.row(), message, deliveries: waiting.deliveries });
            });
        }
        let others =
            self.due.iter().find(|(_, position)| self.waiting[position].row.lease != Some(lease.token));
        Due { rows, next: others.map(|(due, _)| until(*due)) }
    }

    pub(super) fn renew(&mut self, hold: &Hold, duration: Duration) -> bool {
        let end = Instant::now() + duration;
        match hold {
            Hold::Row { identity, token } => {
                self.update_leased(*identity, *token, |waiting| waiting.due = Some(end))
            }
            Hold::Claim { effect_key, token } => {
                let claim = self.ledger.get_mut(effect_key).and_then(|effect| effect.claim.as_mut());
                claim.filter(|(held, _)| held == token).map(|claim| claim.1 = end).is_some()
            }
        }
    }

    pub(super) fn hand_back(&mut self, identity: Uuid, token: Uuid) {
        self.update_leased(identity, token, |waiting| {
            (waiting.row.lease, waiting.due) = (None, Some(Instant::now()));
            waiting.deliveries = waiting.deliveries.saturating_sub(1);
        });
    }

    pub(super) fn backlog(&self) -> Backlog {
        let in_state = |state| self.waiting.values().filter(move |waiting| waiting.row.state == state);
        let is_overtaken = |waiting: &&Waiting| {
            waiting
                .place()
                .is_some_and(|(key, place)| self.lines[key].range(..(place.rank, 0)).next().is_some())
        };
        let overtaken =
            in_state(State::Gap).filter(|waiting| waiting.due.is_some()).filter(is_overtaken).count();
        Backlog {
            waiting: (self.due.len() - overtaken) as u64,
            behind: (in_state(State::Behind).count() + overtaken) as u64,
            blocked_keys: self.lines.len() as u64,
            review: in_state(State::Review).count() as u64,
            oldest_review: in_state(State::Review).map(|waiting| waiting.since.elapsed()).max(),
            ..Backlog::default()
        }
    }

    pub(super) fn prune(&mut self, age: Duration, pruned: &mut Pruned) {
        let old =
            self.ledger.extract_if(.., |_, effect| effect.claim.is_none() && effect.time.elapsed() >= age);
        pruned.ledger += old.count() as u64;
        let is_old =
            |waiting: &Waiting| waiting.row.state == State::Discarded && waiting.since.elapsed() >= age;
        let old: Vec<_> =
            self.waiting.iter().filter(|(_, waiting)| is_old(waiting)).map(|(at, _)| *at).collect();
        pruned.tombstones += old.into_iter().filter_map(|position| self.remove(position)).count() as u64;
    }

    fn update_leased(&mut self, identity: Uuid, token: Uuid, change: impl FnOnce(&mut Waiting)) -> bool {
        let position = self.positions.get(&identity).filter(|at| self.waiting[at].row.lease == Some(token));
        position.copied().map(|position| self.update(position, change)).is_some()
    }

    fn update(&mut self, position: u64, change: impl FnOnce(&mut Waiting)) {
        if let Some(mut waiting) = self.remove(position) {
            change(&mut waiting);
            self.insert(position, waiting);
        }
    }

    fn insert(&mut self, position: u64, waiting: Waiting) {
        self.positions.insert(waiting.subject.identity, position);
        self.due.extend(waiting.due.map(|due| (due, position)));
        if let Some((key, place)) = waiting.place() {
            self.lines.entry(key.clone()).or_default().insert((place.rank, position));
        }
        self.waiting.insert(position, waiting);
    }

    fn remove(&mut self, position: u64) -> Option<Waiting> {
        let waiting = self.waiting.remove(&position)?;
        self.positions.remove(&waiting.subject.identity);
        waiting.due.map(|due| self.due.remove(&(due, position)));
        if let Some((key, place)) = waiting.place()
            && let Some(line) = self.lines.get_mut(key)
            && line.remove(&(place.rank, position))
            && line.is_empty()
        {
            self.lines.remove(key);
        }
        Some(waiting)
    }
}
