//! Decides, with no I/O, which requests a subscription should make next.

use std::collections::VecDeque;
use std::time::Duration;

use onceq_core::backend::{Incoming, Intake, Part, Settlement};
use onceq_core::{Error, ErrorKind, Result};
use tokio::time::Instant;

use super::leases::{Fetched, Leases, Term};
use super::pace::{Pace, Poll, PollKind};
use crate::batch::{MAX_ENTRIES, OVERLAP};

/// How long an acknowledgement waits for others to fill its batch, while there are any that could.
const LINGER: Duration = Duration::from_millis(100);
/// How long `close` holds its releases back for polls under way, which would only take them again.
const POLL_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) enum Job {
    Poll(Poll),
    Delete(Vec<String>),
    Release(Vec<String>),
}

/// What the engine has asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Want {
    Nothing,
    Stream,
    Once(usize),
    /// An on-demand poll found that nothing is left.
    Exhausted,
}

pub(super) struct State {
    pub(super) leases: Leases,
    pace: Pace,
    on_demand: bool,
    want: Want,
    /// Whether the poll under way is an idle one that has not answered. `close` cannot wait for it.
    idling: bool,
    acks: VecDeque<(String, Instant)>,
    deleting: usize,
    releases: Vec<String>,
    releasing: usize,
    /// While open, what ended the subscription. While closing, what could not be settled.
    failure: Option<Error>,
    closing_since: Option<Instant>,
}

impl State {
    pub(super) fn new(intake: &Intake, now: Instant) -> Self {
        Self {
            leases: Leases::default(),
            pace: Pace::new(intake, now),
            on_demand: matches!(intake.part, Part::Isolation | Part::Review),
            want: Want::Nothing,
            idling: false,
            acks: VecDeque::new(),
            deleting: 0,
            releases: Vec::new(),
            releasing: 0,
            failure: None,
            closing_since: None,
        }
    }

    fn is_closing(&self) -> bool {
        self.closing_since.is_some()
    }

    pub(super) fn ensure_live(&self) -> Result<()> {
        if self.is_closing() {
            return Err(Error::new(ErrorKind::Closed, "the subscription was closed"));
        }
        self.outcome()
    }

    pub(super) fn outcome(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Starts a `receive`. An on-demand poll that a cancelled one left under way serves it too.
    pub(super) fn ask(&mut self, max: usize) {
        self.want = match self.on_demand {
            false => Want::Stream,
            true if self.leases.buffered() > 0 || self.pace.polls() > 0 => Want::Nothing,
            true => Want::Once(max.min(MAX_ENTRIES)),
        };
    }

    /// The result of the `receive`, if it has one yet.
    pub(super) fn answer(&mut self, max: usize) -> Option<Vec<Incoming>> {
        if self.leases.buffered() > 0 || self.want == Want::Exhausted {
            return Some(self.leases.hand_out(max));
        }
        // What was fetched may have been lost before it could be handed out.
        self.ask(max);
        None
    }

    pub(super) fn settle(&mut self, batch: &[(u64, Settlement)], now: Instant) {
        let tags = |how| batch.iter().filter(move |(_, settlement)| *settlement == how).map(|(tag, _)| *tag);
        self.acks.extend(tags(Settlement::Ack).filter_map(|tag| Some((self.leases.finish(tag)?, now))));
        self.releases.extend(self.leases.revoke(tags(Settlement::Release)));
    }

    pub(super) fn close(&mut self, now: Instant) {
        if !self.is_closing() {
            self.closing_since = Some(now);
            self.failure = None;
            self.releases.extend(self.leases.revoke_all());
        }
    }

    /// Whether all is done that `close` waits for.
    pub(super) fn is_closed(&self) -> bool {
        let unsettled = self.acks.len() + self.deleting + self.releases.len() + self.releasing;
        self.is_closing() && unsettled == 0 && !self.awaits_polls()
    }

    /// Whether nothing is under way either, so that nothing more can happen.
    pub(super) fn is_finished(&self) -> bool {
        self.is_closed() && !self.idling
    }

    fn awaits_polls(&self) -> bool {
        self.pace.polls() > usize::from(self.idling)
    }

    /// A request to start now. It counts as under way until its end is reported.
    pub(super) fn next_job(&mut self, now: Instant) -> Option<Job> {
        if self.failure.is_some() && !self.is_closing() {
            return None;
        }
        self.next_delete(now).or_else(|| self.next_release(now)).or_else(|| self.next_poll(now))
    }

    /// When time alone may bring a job or end a lease.
    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let linger = self.acks.front().map(|(_, since)| *since + LINGER);
        let grace = self.closing_since.map(|since| since + POLL_GRACE);
        let times = [linger, grace, self.leases.first_end(), Some(self.pace.patience_ends())];
        times.into_iter().flatten().filter(|time| *time > now).min()
    }

    fn next_delete(&mut self, now: Instant) -> Option<Job> {
        let (_, since) = self.acks.front()?;
        let ripe = self.acks.len() >= MAX_ENTRIES || self.leases.held() == 0 || now >= *since + LINGER;
        (ripe && self.deleting < OVERLAP).then(|| {
            self.deleting += 1;
            Job::Delete(
                self.acks.drain(..MAX_ENTRIES.min(self.acks.len())).map(|(receipt, _)| receipt).collect(),
            )
        })
    }

    fn next_release(&mut self, now: Instant) -> Option<Job> {
        let held_back =
            self.awaits_polls() && self.closing_since.is_some_and(|since| now < since + POLL_GRACE);
        (!self.releases.is_empty() && self.releasing == 0 && !held_back).then(|| {
            self.releasing += 1;
            Job::Release(std::mem::take(&mut self.releases))
        })
    }

    fn next_poll(&mut self, now: Instant) -> Option<Job> {
        let poll = match self.want {
            // A full batch is left only when deletes cannot keep up.
            _ if self.is_closing() || self.acks.len() >= MAX_ENTRIES => return None,
            Want::Stream => self.pace.next(&self.leases, now)?,
            // What was just released is among what is left.
            Want::Once(count) if self.releasing == 0 => {
                self.want = Want::Nothing;
                Poll { count, kind: PollKind::Demand }
            }
            _ => return None,
        };
        self.idling = poll.kind == PollKind::Idle;
        self.pace.started(poll);
        Some(Job::Poll(poll))
    }

    /// A poll has answered, though its messages may not be ours for sure yet.
    pub(super) fn poll_answered(&mut self) {
        self.idling = false;
    }

    pub(super) fn polled(&mut self, poll: Poll, reply: Result<(Vec<Fetched>, Term)>, now: Instant) {
        self.poll_answered();
        let (fetched, term) = reply.unwrap_or_else(|error| {
            if !self.is_closing() {
                self.fail(error);
            }
            (Vec::new(), Term { start: now, end: now })
        });
        self.pace.ended(poll, &fetched, &self.leases, term.start, now);
        if self.is_closing() {
            self.releases.extend(fetched.into_iter().map(|fetched| fetched.receipt));
        } else if fetched.is_empty() && self.on_demand {
            self.want = Want::Exhausted;
        } else {
            fetched.into_iter().for_each(|fetched| self.leases.admit(fetched, term));
        }
    }

    pub(super) fn deleted(&mut self, receipts: Vec<String>, result: Result<()>, now: Instant) {
        self.deleting -= 1;
        if let Err(error) = result {
            if !self.is_closing() {
                // `close` tries them once more.
                self.acks.extend(receipts.into_iter().map(|receipt| (receipt, now)));
            }
            self.fail(error);
        }
    }

    pub(super) fn released(&mut self, result: Result<()>) {
        self.releasing -= 1;
        result.unwrap_or_else(|error| self.fail(error));
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::iter;

    use onceq_core::Message;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Plays the engine and the queue. A message's receipt is the same number as its tag.
    struct World {
        state: State,
        now: Instant,
        jobs: VecDeque<Job>,
        fetched: u64,
        running: VecDeque<u64>,
        acked: BTreeSet<String>,
        deletes: Vec<Vec<String>>,
        released: Vec<String>,
    }

    impl World {
        fn new(max_messages: usize) -> Self {
            let lease = Duration::from_secs(3600);
            let intake =
                Intake { part: Part::Main, max_messages, max_bytes: 1 << 26, lease, waits_on_broker: false };
            let now = Instant::now();
            Self {
                state: State::new(&intake, now),
                now,
                jobs: VecDeque::new(),
                fetched: 0,
                running: VecDeque::new(),
                acked: BTreeSet::new(),
                deletes: Vec::new(),
                released: Vec::new(),
            }
        }

        fn plan(&mut self) {
            self.jobs.extend(iter::from_fn(|| self.state.next_job(self.now)));
        }

        fn receive(&mut self, max: usize) {
            self.running.extend(self.state.answer(max).into_iter().flatten().map(|incoming| incoming.tag));
        }

        fn settle(&mut self, settlement: Settlement) {
            let Some(tag) = self.running.pop_front() else { return };
            self.acked.extend((settlement == Settlement::Ack).then(|| tag.to_string()));
            self.state.settle(&[(tag, settlement)], self.now);
        }

        fn end_job(&mut self, available: usize) {
            match self.jobs.pop_front() {
                Some(Job::Poll(poll)) => {
                    let fetch = |_| {
                        let receipt = self.fetched.to_string();
                        self.fetched += 1;
                        Fetched { message: Message::default(), receipt, group: None, delivery_count: 1 }
                    };
                    let reply = (0..poll.count.min(available)).map(fetch).collect();
                    let term = Term { start: self.now, end: self.now + Duration::from_secs(3600) };
                    self.state.polled(poll, Ok((reply, term)), self.now);
                }
                Some(Job::Delete(receipts)) => {
                    self.deletes.push(receipts.clone());
                    self.state.deleted(receipts, Ok(()), self.now);
                }
                Some(Job::Release(receipts)) => {
                    self.released.extend(receipts);
                    self.state.released(Ok(()));
                }
                None => {}
            }
        }

        fn polls(&self) -> Vec<Poll> {
            self.jobs
                .iter()
                .filter_map(|job| if let Job::Poll(poll) = job { Some(*poll) } else { None })
                .collect()
        }
    }

    #[test]
    fn a_backlog_gets_overlapping_polls_and_an_empty_queue_one_long_poll() {
        let mut world = World::new(1000);
        for _ in 0..40 {
            world.receive(1000);
            world.plan();
            world.end_job(10);
        }
        world.receive(1000);
        world.plan();
        assert_eq!(world.polls().len(), OVERLAP);
        (0..400).for_each(|_| world.settle(Settlement::Ack));
        for _ in 0..100 {
            world.end_job(0);
            world.plan();
        }
        assert_eq!(world.polls(), [Poll { count: 10, kind: PollKind::Idle }]);
        assert_eq!(world.deletes.len(), 40);
    }

    #[test]
    fn an_acknowledgement_waits_only_briefly_and_only_for_company() {
        let mut world = World::new(2);
        world.receive(2);
        world.plan();
        world.end_job(2);
        world.receive(2);
        world.settle(Settlement::Ack);
        assert!(world.state.next_delete(world.now).is_none());
        assert!(world.state.next_delete(world.now + LINGER).is_some());
        world.settle(Settlement::Ack);
        assert!(world.state.next_delete(world.now).is_some());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn limits_hold_and_each_message_is_deleted_or_released_once(
            max_messages in 1..60usize,
            steps in vec((0..8u8, 0..20usize), 0..300),
        ) {
            let mut world = World::new(max_messages);
            for (step, amount) in steps {
                match step {
                    0 | 1 => world.receive(amount + 1),
                    2 | 3 => world.end_job(amount),
                    4 | 5 => (0..amount).for_each(|_| world.settle(Settlement::Ack)),
                    6 => world.settle(Settlement::Release),
                    _ => world.now += Duration::from_millis(10) * amount as u32,
                }
                world.plan();
                let (polls, held) = (world.polls(), world.state.leases.held());
                prop_assert!(polls.iter().all(|poll| (1..=10).contains(&poll.count)));
                prop_assert!(held + polls.iter().map(|poll| poll.count).sum::<usize>() <= max_messages);
                let idle = polls.iter().any(|poll| poll.kind == PollKind::Idle);
                prop_assert!(!idle || (polls.len(), held) == (1, 0));
            }
            world.state.close(world.now);
            world.plan();
            while !world.jobs.is_empty() {
                world.end_job(3);
                world.plan();
            }
            prop_assert!(world.state.is_finished());
            prop_assert!(world.deletes.iter().all(|batch| (1..=10).contains(&batch.len())));
            let deleted = world.deletes.concat();
            prop_assert_eq!(&deleted.iter().cloned().collect::<BTreeSet<_>>(), &world.acked);
            let mut ended: Vec<u64> = deleted.iter().chain(&world.released).map(|r| r.parse().unwrap()).collect();
            ended.sort_unstable();
            prop_assert_eq!(ended, (0..world.fetched).collect::<Vec<_>>());
        }
    }
}
