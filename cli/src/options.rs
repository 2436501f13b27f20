//! The options that every command takes, the connections that they name, and the parsers of shared values.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use onceq::backend::{Address, ServerUrl};
use onceq::store::Store;
use onceq::{Bus, DEFAULT_NAMESPACE, ErrorKind, Queue};
use tokio::sync::OnceCell;

/// No clock or column overflows below this.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A mistake in how the program was called, which has an exit status of its own.
#[derive(Debug)]
pub(crate) struct WrongUse(String);

impl fmt::Display for WrongUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongUse {}

pub(crate) fn wrong_use(why: impl fmt::Display) -> anyhow::Error {
    WrongUse(why.to_string()).into()
}

// It has no `Debug`, because the URLs hold passwords.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options", next_display_order = 100)]
pub(crate) struct Global {
    /// The broker: amqp://, kafka:// or sqs:// [default: $ONCEQ_BROKER]
    #[arg(long = "broker", global = true, value_name = "URL")]
    pub(crate) brokers: Vec<String>,
    /// The store: postgres:// or sqlite:// [default: $ONCEQ_STORE]
    #[arg(long, global = true, value_name = "URL")]
    store: Option<String>,
    /// Print data as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[arg(skip)]
    bus: OnceCell<Bus>,
}

impl Global {
    pub(crate) fn broker_url(&self) -> Result<String> {
        if self.brokers.len() > 1 {
            return Err(wrong_use("this command takes one --broker"));
        }
        setting(self.brokers.first(), "ONCEQ_BROKER")
            .ok_or_else(|| wrong_use("no broker is given: pass --broker URL, or set ONCEQ_BROKER"))
    }

    pub(crate) fn store_url(&self) -> Option<String> {
        setting(self.store.as_ref(), "ONCEQ_STORE")
    }

    /// Connects on the first call. The program closes the bus when the command returns.
    pub(crate) async fn bus(&self) -> Result<&Bus> {
        let connect = async || onceq::connect(&self.broker_url()?).await.map_err(blame_the_call);
        self.bus.get_or_try_init(connect).await
    }

    /// The bus, for a command whose messages must outlive it.
    pub(crate) async fn lasting_bus(&self) -> Result<&Bus> {
        if self.parsed_broker_url()?.scheme == "memory" {
            return Err(lost_at_exit("broker", "amqp://, kafka:// or sqs://"));
        }
        self.bus().await
    }

    /// Opens a queue, and creates it if it is missing. Without `ordered`, an existing one may be either.
    pub(crate) async fn queue(&self, name: &str, ordered: bool) -> Result<Queue> {
        let bus = self.bus().await?;
        Ok(if ordered { bus.ordered_queue(name).await? } else { bus.queue(name).await? })
    }

    /// Opens a queue, and never creates it.
    pub(crate) async fn existing_queue(&self, name: &str) -> Result<Queue> {
        Ok(self.bus().await?.verify_only().queue(name).await?)
    }

    /// Asks the broker whether a queue of which the store shows nothing is more than a slip of the pen.
    pub(crate) async fn confirm_queue(&self, name: &str) -> Result<()> {
        let unsure = || {
            format!("the store shows nothing for {name:?}, and only the broker can tell whether it exists")
        };
        self.bus().await.with_context(unsure)?;
        self.existing_queue(name).await.map(drop)
    }

    /// A queue's name within the namespace of the broker's URL. It makes no connection.
    pub(crate) fn address(&self, name: &str) -> Result<Address> {
        let namespace: Option<String> = self.parsed_broker_url()?.take("namespace").map_err(wrong_use)?;
        Address::new(namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE), name).map_err(wrong_use)
    }

    /// Connects to the store, if one is given.
    pub(crate) async fn store(&self) -> Result<Option<Arc<dyn Store>>> {
        match self.store_url() {
            None => Ok(None),
            Some(url) if url.starts_with("memory:") || url.ends_with(":memory:") => {
                Err(lost_at_exit("store", "postgres:// or sqlite://PATH"))
            }
            Some(url) => onceq::connect_store(&url).await.map(Some).map_err(blame_the_call),
        }
    }

    /// Connects to the store, without which `user` cannot work.
    pub(crate) async fn store_for(&self, user: &str) -> Result<Arc<dyn Store>> {
        self.store().await?.ok_or_else(|| needs_store(user))
    }

    pub(crate) async fn close(&self) {
        if let Some(bus) = self.bus.get() {
            bus.close().await;
        }
    }

    fn parsed_broker_url(&self) -> Result<ServerUrl> {
        self.broker_url()?.parse().map_err(wrong_use)
    }
}

/// An empty value means unset, so `--store ''` switches off the variable.
fn setting(option: Option<&String>, variable: &str) -> Option<String> {
    let value = option.cloned().or_else(|| Some(std::env::var_os(variable)?.to_string_lossy().into_owned()));
    value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(crate) fn needs_store(user: &str) -> anyhow::Error {
    wrong_use(format_args!("{user} needs a store: pass --store URL, or set ONCEQ_STORE"))
}

fn lost_at_exit(what: &str, others: &str) -> anyhow::Error {
    wrong_use(format_args!(
        "a {what} in memory lives inside this process, and would lose everything at exit; use {others}"
    ))
}

/// A URL that can never work is wrong use. A server that does not answer is a failure.
fn blame_the_call(error: onceq::Error) -> anyhow::Error {
    if error.kind() == ErrorKind::Invalid { wrong_use(error) } else { error.into() }
}

/// Parses the name of a queue. A misplaced URL would make a queue that is named after a password.
pub(crate) fn queue_name(text: &str) -> Result<String, String> {
    if text.contains("://") {
        return Err("this is a URL, not the name of a queue; put --broker or --store before it".into());
    }
    Address::new(DEFAULT_NAMESPACE, text).map(|_| text.to_owned()).map_err(|error| error.to_string())
}

/// Parses a duration such as `500ms` or `1h30m`.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        _ => Err("write a number and a unit, such as 500ms, 30s, 5m, 2h or 7d, up to 100 years".into()),
    }
}
