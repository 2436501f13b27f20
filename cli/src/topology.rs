//! `onceq topology`: the queues on the broker.

use anyhow::Result;
use serde_json::json;

use crate::options::{Global, queue_name};
use crate::output;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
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

impl Command {
    pub(crate) async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Create { queue, ordered } => create(global, &queue, ordered).await,
        }
    }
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
