//! `onceq topology`: the queues on the broker.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use onceq::topology::{Change, Event, ROUTE_TTL, Reconciler, Topology};
use serde_json::json;

use crate::options::{Global, duration, needs_store, queue_name};
use crate::output;
use crate::signals::Signals;

pub(crate) const HELP: &str = "\
The topology is the store's table with the entries of FILE added. A line that FILE lacks removes nothing:
write `remove = true`. Plan and apply exit with 1 if some queue cannot be put right.

Example of FILE:
  [systems.billing]
  subscriptions = [{ kind = \"order.placed\" }, { kind = \"account.changed\", ordered = true }]
  internal = [{ queue = \"mail\" }]";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show what apply would do, and what has drifted
    #[command(after_help = HELP)]
    Plan(Source),
    /// Create what is missing, open routes, and take removals a step further
    #[command(after_help = HELP)]
    Apply(Source),
    /// Apply again and again, and print each event, until stopped
    #[command(after_help = HELP)]
    Watch {
        #[command(flatten)]
        source: Source,
        /// The pause between cycles [default: 30s]
        #[arg(long, value_name = "DURATION", value_parser = interval)]
        interval: Option<Duration>,
    },
    /// Create a queue if it is missing, and print its name on the broker
    #[command(after_help = "Example:\n  onceq topology create accounts.changes --ordered")]
    Create {
        /// The queue's logical name
        #[arg(value_parser = queue_name)]
        queue: String,
        /// Keep the messages of each sequence key in order
        #[arg(long)]
        ordered: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Source {
    /// A TOML file, read once [default: only the store's table]
    file: Option<PathBuf>,
    /// How long a queue that is marked for removal stays, even if it is empty [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = grace)]
    grace: Option<Duration>,
    /// Create and delete nothing on the broker; what is missing is a failure
    #[arg(long)]
    verify_only: bool,
}

impl Command {
    pub(crate) async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Plan(source) => report(global, source.reconciler(global).await?.plan().await?),
            Self::Apply(source) => report(global, source.reconciler(global).await?.apply().await?),
            Self::Watch { source, interval } => {
                let reconciler = source.reconciler(global).await?;
                watch(global, interval.into_iter().fold(reconciler, Reconciler::interval)).await
            }
            Self::Create { queue, ordered } => create(global, &queue, ordered).await,
        }
    }
}

impl Source {
    async fn reconciler(self, global: &Global) -> Result<Reconciler> {
        if self.file.is_none() && global.store_url().is_none() {
            return Err(needs_store("with no FILE, this command"));
        }
        let topology = self.file.map(Topology::read).transpose()?.unwrap_or_default();
        let bus = global.bus().await?;
        let bus = if self.verify_only { bus.verify_only() } else { bus.clone() };
        let reconciler = global.store().await?.into_iter().fold(Reconciler::new(&bus), Reconciler::store);
        Ok(self.grace.into_iter().fold(reconciler, Reconciler::grace).declare(topology))
    }
}

fn grace(text: &str) -> Result<Duration, String> {
    let why = || format!("it must be longer than {ROUTE_TTL:?}, for which publishers cache their routes");
    Some(duration(text)?).filter(|grace| *grace > ROUTE_TTL).ok_or_else(why)
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|interval| !interval.is_zero()).ok_or("it must not be zero".into())
}

/// With no store the routes end with this process, so their opening is no news.
fn is_news(global: &Global) -> impl Fn(&Event) -> bool + use<> {
    let has_store = global.store_url().is_some();
    move |event| has_store || event.change != Change::Routed
}

fn report(global: &Global, mut events: Vec<Event>) -> Result<()> {
    events.retain(is_news(global));
    if global.json {
        output::print_json(&events)?;
    } else if events.is_empty() {
        output::print("no changes")?;
    } else {
        events.iter().try_for_each(print_line)?;
    }
    match events.iter().filter(|event| event.change == Change::Failed).count() {
        0 => Ok(()),
        failed => bail!("{} could not be put right", output::count(failed as u64, "thing")),
    }
}

fn print_line(event: &Event) -> Result<()> {
    output::print(output::escape(&event.to_string()))
}

async fn watch(global: &Global, reconciler: Reconciler) -> Result<()> {
    let (mut signals, json, is_news) = (Signals::catch()?, global.json, is_news(global));
    // Repairs matter more than their report, so a broken stdout does not end them.
    let print = move |event: &Event| {
        if is_news(event) {
            let printed = if json { output::print_json(event) } else { print_line(event) };
            printed.unwrap_or_else(|error| output::note(format_args!("{error:#}")));
        }
    };
    Ok(reconciler.on_event(print).run_until(signals.next()).await?)
}

async fn create(global: &Global, name: &str, ordered: bool) -> Result<()> {
    let queue = global.queue(name, ordered).await?;
    let (physical, ordered) = (queue.physical_names(), queue.is_ordered());
    if global.json {
        let created =
            json!({"queue": physical.first(), "shards": physical, "name": name, "ordered": ordered});
        return output::print_json(&created);
    }
    let kind = if ordered { "ordered queue" } else { "queue" };
    output::print(format_args!("{kind} {name:?} is ready as {}", physical.join(", ")))
}
