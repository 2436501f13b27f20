//! The one handler, in each of its forms. It does what its cue says.

use onceq::{Consumer, Failure, Received, Task, Tx};
use serde::{Deserialize, Serialize};

use super::Role;
use super::line::{Cue, Line};
use super::watch::WatchedStore;
use crate::history::{Event, Step};
use crate::stage::errand;

/// The queue that follow-ups go to.
pub(crate) const FOLLOW_UPS: &str = "follow-ups";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Handler {
    /// Transactional with a store, and plain without.
    Single,
    /// The batch form of `Single`.
    Batch,
    /// Transactional, with group commit.
    Grouped,
    External,
    Idempotent,
}

/// The task of every scenario.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Errand {
    pub text: String,
}

impl Task for Errand {
    const KIND: &str = "conformance.errand";
    const SCHEMA: &str = "1";

    fn effect_key(&self) -> String {
        self.text.clone()
    }
}

type Call = Received<Errand>;
type Transaction = Tx<WatchedStore>;

pub(super) fn plain(consumer: Consumer, role: &Role, line: &Line) -> Consumer {
    let actor = Actor { queue: role.queue.clone(), line: line.clone() };
    match role.handler {
        Handler::Batch => consumer.on_batch(async move |calls: Vec<Call>| Ok(actor.each(calls, None).await)),
        _ => consumer.on(async move |call: Call| actor.act(call, 1, None).await),
    }
}

pub(super) fn with_store(
    consumer: Consumer<WatchedStore>,
    role: &Role,
    line: &Line,
) -> Consumer<WatchedStore> {
    let actor = Actor { queue: role.queue.clone(), line: line.clone() };
    let consumer = if role.handler == Handler::Grouped { consumer.group_commit() } else { consumer };
    match role.handler {
        Handler::Single | Handler::Grouped => {
            consumer.on_tx(async move |call: Call, tx: &mut Transaction| actor.act(call, 1, Some(tx)).await)
        }
        Handler::Batch => consumer.on_tx_batch(async move |calls: Vec<Call>, tx: &mut Transaction| {
            Ok(actor.each(calls, Some(tx)).await)
        }),
        Handler::External => consumer.on_external(async move |call: Call| actor.act(call, 1, None).await),
        Handler::Idempotent => consumer.on_idempotent(async move |call: Call| actor.act(call, 1, None).await),
    }
}

#[derive(Clone)]
struct Actor {
    queue: String,
    line: Line,
}

/// Reports a call that is dropped before it returns.
struct Running<'a>(&'a Line, Option<Event>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|cancelled| self.0.mention(cancelled));
    }
}

impl Actor {
    async fn each(self, calls: Vec<Call>, mut tx: Option<&mut Transaction>) -> Vec<Result<(), Failure>> {
        let (size, mut results) = (calls.len(), Vec::new());
        for call in calls {
            results.push(self.clone().act(call, size, tx.as_deref_mut()).await);
        }
        results
    }

    async fn act(self, call: Call, batch: usize, tx: Option<&mut Transaction>) -> Result<(), Failure> {
        let id = &call.message.id;
        let mut running = Running(&self.line, Some(Event::new(&self.queue, id, Step::Cancelled, "")));
        let company = if batch > 1 { format!(", in a batch of {batch}") } else { String::new() };
        let note = format!("attempt {}, text {:.20}{company}", call.attempt, call.task.text);
        let cue = self.tell(id, Step::Started, note).await;
        let result = self.perform(&call, cue, tx).await;
        self.tell(id, Step::Returned, result.as_ref().map_or_else(Failure::to_string, |()| "ok".into()))
            .await;
        running.1 = None;
        if cue == Cue::Panic {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("a scripted panic"));
        }
        result
    }

    async fn perform(&self, call: &Call, cue: Cue, tx: Option<&mut Transaction>) -> Result<(), Failure> {
        let id = &call.message.id;
        if let Cue::Take(time) = cue {
            tokio::time::sleep(time).await;
        }
        let result = match cue {
            Cue::Temporary | Cue::FollowUpAndFail => Err(Failure::temporary("a scripted temporary failure")),
            Cue::Permanent | Cue::Panic => Err("a scripted failure".into()),
            Cue::Unknown => Err(Failure::unknown("a scripted time-out")),
            _ => Ok(()),
        };
        let Some(tx) = tx else {
            if result.is_ok() || cue == Cue::Unknown {
                self.tell(id, Step::Effect, String::new()).await;
            }
            return result;
        };
        // A call that is going to fail writes too, so that a missing rollback shows.
        tx.connection()
            .execute("INSERT INTO effects (queue, id) VALUES ($1, $2)", &[&self.queue, id])
            .await?;
        match cue {
            Cue::Swallow => drop(tx.connection().execute("SELECT * FROM no_such_table", &[]).await),
            Cue::FollowUp | Cue::FollowUpAndFail => {
                tx.publish(FOLLOW_UPS, errand(&format!("{id}-after-{}", call.attempt)))?;
            }
            _ => {}
        }
        result
    }

    async fn tell(&self, id: &str, step: Step, note: String) -> Cue {
        self.line.tell(vec![Event::new(&self.queue, id, step, note)]).await.pop().unwrap_or(Cue::Go)
    }
}
