//! Random operations must give the same answers on Postgres, on SQLite and in memory.
//!
//! Every wait is zero or some hours, so that no answer depends on how fast a store is.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use onceq_core::memory::MemoryStore;
use onceq_core::store::*;
use onceq_core::{Reason, Verdict};

use crate::lab::*;

const STATES: [State; 5] = [State::Ready, State::Retry, State::Behind, State::Review, State::Discarded];
const NAMESPACES: [&str; 2] = ["a", "b"];
const QUEUES: [&str; 2] = ["a.one", "b.one"];

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn all_stores_agree() {
    for seed in 0..3 {
        let compare = async |postgres: &Lab| {
            let (sqlite, memory) = (Lab::sqlite().await, MemoryStore::default());
            let mut players =
                [&**postgres, &*sqlite, &memory].map(|store| Player { store, random: Rng::with_seed(seed) });
            for step in 0..500 {
                let mut answers = Vec::new();
                for player in &mut players {
                    answers.push(player.step().await);
                }
                assert_eq!(answers[0], answers[1], "Postgres and SQLite, seed {seed}, step {step}");
                assert_eq!(answers[0], answers[2], "Postgres and memory, seed {seed}, step {step}");
            }
        };
        Lab::postgres().await.run(compare).await;
    }
}

fn hours(duration: Duration) -> Duration {
    HOUR * duration.as_nanos().div_ceil(HOUR.as_nanos()) as u32
}

fn rounded(row: Row) -> Row {
    Row { wait: row.wait.map(hours), ..row }
}

struct Player<'a> {
    store: &'a dyn Store,
    random: Rng,
}

impl Player<'_> {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.random.bool().then(|| make(self))
    }

    /// Subjects share effects and keys.
    fn subject(&mut self) -> Subject {
        let number = self.random.u8(..14);
        let key = (!number.is_multiple_of(3)).then(|| format!("key-{}", number % 3));
        Subject { effect_key: format!("effect-{}", number % 9), key, ..subject(number) }
    }

    fn wait(&mut self) -> Duration {
        self.pick(&[NOW, NOW, HOUR, HOUR * 50])
    }

    fn token(&mut self) -> Uuid {
        Uuid::from_u128(self.random.u128(..2))
    }

    fn limits(&mut self) -> (usize, usize) {
        (self.pick(&[1, 3, ALL]), self.pick(&[0, ALL, ALL]))
    }

    fn reason(&mut self) -> Reason {
        self.pick(&Reason::ALL[..2])
    }

    fn change(&mut self, subject: &Subject, facts: &Facts) -> Change {
        let claim = LedgerChange::Claim(Lease { token: self.token(), duration: self.wait() });
        let place =
            self.maybe(|p| Place { rank: p.random.u64(..4), wake_at: p.maybe(|p| p.random.u64(..4)) });
        let row = Row {
            state: self.pick(&STATES),
            attempts: self.random.u32(..),
            starts: self.random.u32(..3),
            wait: self.maybe(Self::wait),
            lease: self.maybe(Self::token),
            place: place.filter(|_| subject.key.is_some()),
            verdict: self.maybe(|p| Verdict::new(p.reason(), "error", p.maybe(|_| "owner"))),
        };
        let mut message = message(subject);
        message.kind = self.pick(&["x", "y"]).into();
        let put = RowChange::Put(row, (self.random.bool() || facts.row.is_none()).then(|| Arc::new(message)));
        Change {
            ledger: self.pick(&[LedgerChange::Keep, LedgerChange::Apply, LedgerChange::Clear, claim]),
            row: self.pick(&[RowChange::Keep, RowChange::Delete, put.clone(), put]),
        }
    }

    async fn transact(&mut self, queue: &str) -> String {
        let mut subjects: Vec<Subject> = Vec::new();
        for _ in 0..self.random.u8(1..5) {
            let subject = self.subject();
            if subjects.iter().all(|other| other.effect_key != subject.effect_key) {
                subjects.push(subject);
            }
        }
        let (transaction, mut facts) = self.store.open(queue, &subjects, HOUR).await.unwrap();
        let mut changes = Changes::default();
        for (subject, facts) in subjects.iter().zip(&mut facts) {
            changes.subjects.push(self.change(subject, facts));
            if let Some(key) =
                subject.key.clone().filter(|key| changes.keys.iter().all(|other| other.key != *key))
            {
                let cursor = self.maybe(|p| p.random.u64(..4));
                changes.keys.push(KeyChange { key, cursor, wake: self.random.bool() });
            }
            facts.row = facts.row.take().map(rounded);
            if let Ledger::Claimed { remaining, .. } = &mut facts.ledger {
                *remaining = hours(*remaining);
            }
        }
        // Order is promised per key, so entries with a key and without one do not share a commit.
        let keyed = self.random.bool();
        for _ in 0..self.random.u8(..3) {
            let entry =
                entry(&self.random.u32(..).to_string(), keyed.then(|| self.pick(&["k", "l", "m", "n"])));
            let (namespace, queue) = (self.pick(&NAMESPACES).into(), self.maybe(|_| "one".into()));
            changes.outbox.push(OutboxEntry { namespace, queue, ..entry });
        }
        changes.decisions.extend(self.maybe(|p| Decision {
            id: subjects[0].id.clone(),
            action: p.pick(&[Action::Replay, Action::Discard, Action::DiscardApplied]),
            reason: p.reason(),
            skipped_gap: p.random.bool(),
            note: p.maybe(|_| "note".into()),
            replaced_body: p.maybe(|p| vec![0; p.random.usize(..2)]),
            time: None,
        }));
        if self.random.u8(..8) == 0 {
            transaction.rollback().await
        } else {
            transaction.commit(changes).await
        }
        .unwrap();
        format!("{facts:?}")
    }

    async fn relay(&mut self) -> String {
        let (namespace, (max_rows, max_bytes)) = (self.pick(&NAMESPACES), self.limits());
        let Some((batch, rows)) = self.store.take_outbox(namespace, max_rows, max_bytes, HOUR).await.unwrap()
        else {
            return String::new();
        };
        let result = |_| match self.random.u8(..10) {
            0 => Relayed::Deferred { wait: self.wait(), error: "error".into() },
            1 => Relayed::Kept,
            _ => Relayed::Sent,
        };
        batch.finish(&rows.iter().map(result).collect::<Vec<_>>()).await.unwrap();
        format!("{rows:?}")
    }

    async fn list(&mut self, queue: &str) -> String {
        let ((max_rows, max_bytes), state) = (self.limits(), self.pick(&STATES));
        let mut wanted = Filter { max_rows, max_bytes, ..filter(state) };
        match self.random.u8(..5) {
            0 => wanted.ids = (0..6).map(|_| self.subject().id).collect(),
            1 => wanted.reason = Some(self.reason()),
            2 => wanted.kind = Some("x".into()),
            3 => {
                wanted.after =
                    self.store.rows(queue, &wanted).await.unwrap().first().map_or(0, |row| row.position)
            }
            _ => {}
        }
        let rows = self.store.rows(queue, &wanted).await.unwrap().into_iter();
        format!("{:?}", rows.map(|row| (row.subject, rounded(row.row), row.message)).collect::<Vec<_>>())
    }

    async fn step(&mut self) -> String {
        let (store, queue, Subject { identity, id, effect_key, .. }) =
            (self.store, self.pick(&QUEUES), self.subject());
        let (token, only) = (self.token(), self.maybe(|_| queue));
        match self.random.u8(..20) {
            0..8 => self.transact(queue).await,
            8..10 => self.relay().await,
            10..12 => self.list(queue).await,
            12 | 13 => {
                // Rows that fall due in one commit may be taken in any order, so all are taken.
                let lease = Lease { token: Uuid::from_u128(self.random.u128(..)), duration: HOUR * 2 };
                let Due { mut rows, next } = store.take_due(queue, lease, ALL, ALL).await.unwrap();
                rows.sort_by_key(|row| row.identity);
                let returned: Vec<_> =
                    rows.iter().step_by(2).map(|row| (row.identity, lease.token)).collect();
                store.hand_back(queue, &returned).await.unwrap();
                let rows: Vec<_> =
                    rows.into_iter().map(|due| DueRow { row: rounded(due.row), ..due }).collect();
                format!("{rows:?} {:?}", next.map(hours))
            }
            14 => {
                let holds = [Hold::Row { identity, token }, Hold::Claim { effect_key, token }];
                format!("{:?}", store.renew(queue, &holds, HOUR * 3).await.unwrap())
            }
            15 => store.hand_back(queue, &[(identity, token)]).await.map(|()| String::new()).unwrap(),
            16 => {
                let decisions = store.decisions(queue, &id).await.unwrap().into_iter();
                format!("{:?}", decisions.map(|made| Decision { time: None, ..made }).collect::<Vec<_>>())
            }
            17 => {
                let entry = store.ledger_entry(queue, &effect_key).await.unwrap();
                format!("{:?}", entry.map(|entry| (entry.message_id, entry.claim.map(hours))))
            }
            18 => {
                let ageless = |backlog: Backlog| Backlog {
                    oldest_review: backlog.oldest_review.map(|_| NOW),
                    ..backlog
                };
                format!(
                    "{:?}",
                    store.backlog(only).await.unwrap().into_iter().map(ageless).collect::<Vec<_>>()
                )
            }
            _ => format!("{:?}", store.prune(only, self.wait()).await.unwrap()),
        }
    }
}
