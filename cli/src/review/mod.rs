//! `onceq review`: its subcommands, and how they select records.

mod decide;
mod desk;
mod read;
mod record;

use std::collections::HashSet;

use anyhow::{Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use onceq::{Reason, Select};

use crate::options::{Global, queue_name, wrong_use};

pub(crate) const HELP: &str = "\
With a store these work on the records in it, and otherwise on those on the broker.

Examples:
  onceq review list billing.reminders --reason failed
  onceq review show billing.reminders reminder-417
  onceq review replay billing.reminders --reason attempts-exhausted
  onceq review discard billing.reminders reminder-417 --note 'paid by phone'";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List records, oldest first; all of them unless some are selected
    #[command(after_help = "Example:\n  onceq review list billing.reminders --reason failed --json")]
    List(read::List),
    /// Show records in full, with the past decisions about them
    #[command(after_help = "Example:\n  onceq review show billing.reminders reminder-417")]
    Show(Selection),
    /// Run messages again, with the same ids and keys and fresh counters
    #[command(
        after_help = "Example:\n  onceq review replay billing.reminders reminder-417 --payload fixed.json"
    )]
    Replay(decide::Replay),
    /// End records for good; it needs a store
    #[command(
        after_help = "Example:\n  onceq review discard billing.reminders reminder-417 --note 'paid by phone'"
    )]
    Discard(decide::Discard),
    /// Move records from the broker into the store; all of them unless some are selected
    #[command(after_help = "Example:\n  onceq review collect billing.reminders --store sqlite://review.db")]
    Collect(Selection),
}

impl Command {
    pub(crate) async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::List(list) => list.run(global).await,
            Self::Show(selection) => read::show(global, &selection).await,
            Self::Replay(replay) => replay.run(global).await,
            Self::Discard(discard) => discard.run(global).await,
            Self::Collect(selection) => decide::collect(global, &selection).await,
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// The queue
    #[arg(value_parser = queue_name)]
    queue: String,
    /// The records with these message ids
    #[arg(value_name = "ID", conflicts_with = "all")]
    ids: Vec<String>,
    /// Every record
    #[arg(long)]
    all: bool,
    /// Only records with this reason
    #[arg(long, value_name = "R", value_parser = reasons())]
    reason: Option<Reason>,
    /// Only messages of this kind
    #[arg(long)]
    kind: Option<String>,
}

fn reasons() -> impl TypedValueParser<Value = Reason> {
    PossibleValuesParser::new(Reason::ALL.iter().map(|reason| reason.as_str())).try_map(|name| name.parse())
}

impl Selection {
    fn select(&self) -> Select {
        let select = if self.ids.is_empty() { Select::all() } else { Select::ids(&self.ids) };
        let select = self.reason.into_iter().fold(select, Select::reason);
        self.kind.iter().fold(select, Select::kind)
    }

    /// An empty variable in a script must not come to mean every record.
    fn require(&self) -> Result<()> {
        if self.ids.is_empty() && !self.all && !self.is_filtered() {
            return Err(wrong_use("select records by their ids, by --reason or --kind, or with --all"));
        }
        Ok(())
    }

    fn is_filtered(&self) -> bool {
        self.reason.is_some() || self.kind.is_some()
    }

    /// The ids that were asked for and are not among `found`.
    fn missing(&self, found: &HashSet<String>) -> Vec<&String> {
        self.ids.iter().filter(|id| !found.contains(*id)).collect()
    }

    fn ensure_found(&self, found: &HashSet<String>) -> Result<()> {
        let missing: Vec<_> = self.missing(found).iter().map(|id| format!("{id:?}")).collect();
        if !missing.is_empty() {
            let record = if self.is_filtered() { "selected record" } else { "record" };
            bail!("no {record} in the review of {:?} has the id {}", self.queue, missing.join(" or "));
        }
        Ok(())
    }
}
