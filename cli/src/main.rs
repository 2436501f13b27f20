//! The `onceq` program: reads the command line, runs one command, and turns its result into an exit status.

mod conformance;
mod ledger;
mod options;
mod output;
mod publish;
mod review;
mod signals;
mod status;
mod topology;
mod work;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::options::{Global, WrongUse};

const FAILURE: u8 = 1;
const WRONG_USE: u8 = 2;

const EXAMPLES: &str = "\
Examples:
  export ONCEQ_BROKER=amqp://guest:guest@localhost ONCEQ_STORE=postgres://localhost/billing
  onceq publish billing.reminders reminders.jsonl
  onceq work billing.reminders -- ./send-reminder
  onceq review list billing.reminders

Exit status: 0 on success, 1 on failure, 2 on wrong use.";

/// Task queues on RabbitMQ, Kafka and SQS: nothing lost, doubled or reordered
#[derive(Parser)]
#[command(name = "onceq", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Publish messages from a JSON file or stdin
    #[command(after_help = publish::HELP)]
    Publish(publish::Args),
    /// Run a command for each message
    #[command(after_help = work::HELP)]
    Work(work::Args),
    /// See and decide the messages that wait for a person
    #[command(subcommand, after_help = review::HELP)]
    Review(review::Command),
    /// See and prune the record of applied effects
    #[command(subcommand)]
    Ledger(ledger::Command),
    /// Show what each queue holds
    #[command(after_help = status::HELP)]
    Status(status::Args),
    /// Keep the queues and routes on the broker as they are declared
    #[command(subcommand)]
    Topology(topology::Command),
    /// Find out by experiment which promises hold on which broker
    #[command(after_help = conformance::HELP)]
    Conformance(conformance::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(onceq completions bash)")]
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

impl Command {
    async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Publish(args) => args.run(global).await,
            Self::Work(args) => args.run(global).await,
            Self::Review(command) => command.run(global).await,
            Self::Ledger(command) => command.run(global).await,
            Self::Status(args) => args.run(global).await,
            Self::Topology(command) => command.run(global).await,
            Self::Conformance(args) => args.run(global).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "onceq", &mut script);
                output::print(String::from_utf8_lossy(&script).trim_end())
            }
        }
    }
}

fn main() -> ExitCode {
    onceq_conformance::serve_worker();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(mistake) => {
            // It quotes the arguments, and one of them may hold a password.
            output::note(mistake.to_string().trim_end());
            return WRONG_USE.into();
        }
    };
    let Err(error) = run(cli) else { return ExitCode::SUCCESS };
    output::note(format_args!("error: {error:#}"));
    if error.is::<WrongUse>() { WRONG_USE.into() } else { FAILURE.into() }
}

fn run(Cli { global, command }: Cli) -> Result<()> {
    // The suite's faults are deliberate, and would fill the log with warnings.
    if !matches!(command, Command::Conformance(_)) || std::env::var_os("ONCEQ_LOG").is_some() {
        output::start_log()?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        let result = command.run(&global).await;
        global.close().await;
        result
    });
    // This drops what still runs, which kills its commands. A client that is stuck is not waited for.
    runtime.shutdown_timeout(Duration::from_secs(2));
    result
}
