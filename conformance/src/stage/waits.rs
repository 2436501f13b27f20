//! Waiting for the history to show something. The bound on a wait is generous: only a stall reaches it.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use onceq::{Reason, Record, Select};
use tokio::time::{sleep, timeout};

use super::Stage;
use crate::history::{Event, History, Step};

/// Events that come together are looked at together.
const GATHER: Duration = Duration::from_millis(10);
/// A commit whose worker died leaves no event.
const POLL: Duration = Duration::from_millis(250);

/// `Err` says what is still awaited.
type Awaited<T> = Result<T, String>;

/// A wait that ran out.
#[derive(Debug)]
pub(crate) struct Stall {
    patience: Duration,
    what: String,
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "waited {:?} for {}", self.patience, self.what)
    }
}

impl Stage {
    pub(crate) async fn poll<T, F>(&self, look: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<Awaited<T>>>,
    {
        let (mut began, mut effects, patience) = (Instant::now(), 0, self.site.patience);
        loop {
            // A backlog that is being worked off is no stall, however slow the machine.
            let so_far = self.script.read(|history| history.every(Step::Effect).count());
            if std::mem::replace(&mut effects, so_far) < so_far {
                began = Instant::now();
            }
            let changed = self.script.changed.notified();
            match look().await? {
                Ok(found) => return Ok(found),
                Err(what) if began.elapsed() > patience => bail!(Stall { patience, what }),
                Err(_) => drop(timeout(POLL, changed).await),
            }
            sleep(GATHER).await;
        }
    }

    pub(crate) async fn until<T>(&self, look: impl Fn(&History) -> Awaited<T>) -> Result<T> {
        self.poll(|| async { self.read_effects().await.map(|()| self.script.read(&look)) }).await
    }

    /// Fails if the broker or the engine leaves `call` hanging.
    pub(crate) async fn soon<T>(&self, what: &str, call: impl Future<Output = T>) -> Result<T> {
        let Ok(answer) = timeout(self.site.patience, call).await else {
            bail!(Stall { patience: self.site.patience, what: what.into() })
        };
        Ok(answer)
    }

    /// Waits until a message has taken a step, and returns the first time that it did.
    pub(crate) async fn seen(&self, id: &str, step: Step) -> Result<Event> {
        self.seen_nth(id, step, 1).await
    }

    pub(crate) async fn seen_nth(&self, id: &str, step: Step, nth: usize) -> Result<Event> {
        let missing =
            || format!("{id} to be {step:?}{}", if nth > 1 { format!(" {nth} times") } else { "".into() });
        self.until(|history| self.here(history.of(id, step)).nth(nth - 1).cloned().ok_or_else(missing)).await
    }

    /// Waits until messages have taken a step `times` in all.
    pub(crate) async fn seen_any(&self, step: Step, times: usize) -> Result<()> {
        let missing = || format!("{times} messages to be {step:?}");
        self.until(|history| self.here(history.every(step)).nth(times - 1).map(drop).ok_or_else(missing))
            .await
    }

    pub(crate) async fn seen_each(&self, ids: &[impl AsRef<str> + Sync], step: Step) -> Result<()> {
        let waiting = |history: &History| {
            ids.iter().map(AsRef::as_ref).find(|id| self.here(history.of(id, step)).next().is_none())
        };
        self.until(|history| waiting(history).map_or(Ok(()), |id| Err(format!("{id} to be {step:?}")))).await
    }

    pub(crate) async fn applied(&self, ids: &[impl AsRef<str> + Sync]) -> Result<()> {
        self.seen_each(ids, Step::Effect).await
    }

    /// Waits for a message to reach review, and checks that it has one record, with this reason.
    pub(crate) async fn reviewed(&self, id: &str, reason: Reason) -> Result<Record> {
        self.seen(id, Step::Parked).await?;
        let mut records = self.records(Select::id(id)).await?;
        let reasons: Vec<_> = records.iter().map(|record| record.reason).collect();
        ensure!(reasons == [reason], "{id} should have one record, {reason}, and has {reasons:?}");
        Ok(records.remove(0))
    }

    /// Lists records. Any that a scenario leaves in review unread is a failure.
    pub(crate) async fn records(&self, select: Select) -> Result<Vec<Record>> {
        let records = self.review().list(&select).await?;
        records.iter().for_each(|record| self.mark(&record.message.id, Step::Examined));
        Ok(records)
    }

    /// Each time so far that a message took a step.
    pub(crate) fn events(&self, id: &str, step: Step) -> Vec<Event> {
        self.script.read(|history| self.here(history.of(id, step)).cloned().collect())
    }

    /// Each time so far that any message took a step.
    pub(crate) fn all(&self, step: Step) -> Vec<Event> {
        self.script.read(|history| self.here(history.every(step)).cloned().collect())
    }

    /// Checks how often a message has taken a step.
    pub(crate) fn times(&self, id: &str, step: Step, times: usize) -> Result<()> {
        let seen = self.events(id, step).len();
        ensure!(seen == times, "{id} was {step:?} {seen} times, not {times}");
        Ok(())
    }

    /// How long a message waited between the end of each call and the next.
    pub(crate) fn pauses(&self, id: &str) -> Vec<Duration> {
        let (ends, starts) = (self.events(id, Step::Returned), self.events(id, Step::Started));
        ends.iter().zip(starts.iter().skip(1)).map(|(end, start)| start.at.saturating_sub(end.at)).collect()
    }

    fn here<'a>(&self, events: impl Iterator<Item = &'a Event>) -> impl Iterator<Item = &'a Event> {
        events.filter(|event| event.queue == self.queue.name())
    }

    pub(super) async fn read_effects(&self) -> Result<()> {
        let Some(database) = &self.database else { return Ok(()) };
        if self.script.read(|history| history.every(Step::Started).next().is_some()) {
            let record =
                |queue: &str, id: &str| self.script.record(Event::new(queue, id, Step::Effect, "its row"));
            database.each_new_effect(record).await?;
        }
        Ok(())
    }
}
