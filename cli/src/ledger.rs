//! `onceq ledger`: the store's record of which effects have happened.

use std::time::Duration;

use anyhow::{Result, bail};
use onceq::Timestamp;
use onceq::store::{LedgerEntry, Pruned};
use serde::Serialize;
use serde_json::json;

use crate::options::{Global, duration, queue_name};
use crate::output;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show whether effects are applied, and by which message
    #[command(after_help = "Example:\n  onceq ledger show billing.reminders invoice-417:reminder:2021-03")]
    Show {
        /// The queue
        #[arg(value_parser = queue_name)]
        queue: String,
        /// The effects
        #[arg(value_name = "EFFECT_KEY", required = true)]
        effect_keys: Vec<String>,
    },
    /// Forget old effects; a message with such a key would then run again
    #[command(after_help = "Example:\n  onceq ledger prune billing.reminders --older-than 90d")]
    Prune {
        /// The queue [default: every queue in the store, of any namespace]
        #[arg(value_parser = queue_name)]
        queue: Option<String>,
        /// The age from which rows are deleted, such as 90d
        #[arg(long, value_name = "D", value_parser = duration)]
        older_than: Duration,
    },
}

impl Command {
    pub(crate) async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Show { queue, effect_keys } => show(global, &queue, &effect_keys).await,
            Self::Prune { queue, older_than } => prune(global, queue.as_deref(), older_than).await,
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Effect<'a> {
    effect_key: &'a str,
    state: &'a str,
    id: Option<String>,
    time: Option<Timestamp>,
}

impl<'a> Effect<'a> {
    fn new(effect_key: &'a str, entry: Option<LedgerEntry>) -> Self {
        let state = match entry.as_ref().map(|entry| entry.claim) {
            None => "absent",
            Some(None) => "applied",
            Some(Some(Duration::ZERO)) => "unknown",
            Some(Some(_)) => "running",
        };
        let (id, time) = entry.map(|entry| (entry.message_id, entry.time)).unzip();
        Self { effect_key, state, id, time }
    }

    fn row(&self) -> [String; 4] {
        let (id, time) =
            (self.id.clone().unwrap_or_default(), self.time.map(output::time).unwrap_or_default());
        [self.effect_key.into(), self.state.into(), id, time]
    }
}

async fn show(global: &Global, queue: &str, effect_keys: &[String]) -> Result<()> {
    let qualified = global.address(queue)?.qualified();
    let (store, mut effects) = (global.store_for("the ledger").await?, Vec::new());
    for key in effect_keys {
        effects.push(Effect::new(key, store.ledger_entry(&qualified, key).await?));
    }
    let absent = effects.iter().filter(|effect| effect.id.is_none());
    let absent: Vec<_> = absent.map(|effect| format!("{:?}", effect.effect_key)).collect();
    if absent.len() == effects.len() {
        global.confirm_queue(queue).await?;
    }
    if global.json {
        output::print_json(&effects)?;
    } else {
        let heading = ["EFFECT KEY", "STATE", "ID", "TIME"].map(String::from);
        output::print_table([heading].into_iter().chain(effects.iter().map(Effect::row)))?;
    }
    if !absent.is_empty() {
        bail!("the ledger of {queue:?} has no row for {}", absent.join(" or "));
    }
    Ok(())
}

async fn prune(global: &Global, queue: Option<&str>, age: Duration) -> Result<()> {
    let qualified = queue.map(|queue| global.address(queue)).transpose()?.map(|address| address.qualified());
    let pruned = global.store_for("the ledger").await?.prune(qualified.as_deref(), age).await?;
    if let Some(queue) = queue.filter(|_| pruned == Pruned::default()) {
        global.confirm_queue(queue).await?;
    }
    let Pruned { ledger, tombstones } = pruned;
    if global.json {
        return output::print_json(&json!({"ledger": ledger, "tombstones": tombstones}));
    }
    let (rows, tombstones) = (output::count(ledger, "ledger row"), output::count(tombstones, "tombstone"));
    output::print(format_args!("pruned {rows} and {tombstones}"))
}
