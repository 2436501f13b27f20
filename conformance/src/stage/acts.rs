//! What a scenario does to the servers, and what it decides in a person's place.

use std::sync::Arc;

use anyhow::{Result, ensure};
use onceq::{Decided, Discard, Replay, Select};

use super::Stage;
use crate::Control;
use crate::history::Step;
use crate::scenario::{not_run, unsupported};

impl Stage {
    pub(crate) async fn replay(&self, id: &str, how: Replay) -> Result<()> {
        decided(id, self.review().replay(&Select::id(id), &how).await?)
    }

    pub(crate) async fn discard(&self, id: &str, how: Discard) -> Result<()> {
        // It is marked first, because its followers may run before the call returns.
        self.mark(id, Step::Discarded);
        decided(id, self.review().discard(&Select::id(id), &how).await?)
    }

    /// Ends the workers' connections to the broker, and refuses new ones.
    pub(crate) fn cut(&self) {
        self.fault("cutting the connections");
        self.props.cable.cut();
    }

    pub(crate) fn mend(&self) {
        self.fault("allowing connections again");
        self.props.cable.mend();
    }

    pub(crate) fn control(&self) -> Result<Arc<dyn Control>> {
        match self.site.target.control.clone() {
            Some(control) => Ok(control),
            None if self.site.is_in_process() => {
                unsupported("a broker in the process has no server to restart")
            }
            None => not_run("the suite did not start this server, so it does not restart it"),
        }
    }

    pub(crate) async fn kill_broker(&self) -> Result<()> {
        let control = self.control()?;
        self.fault("killing the broker");
        *self.props.killed.lock() = Some(control.clone());
        self.props.to_the_end(async move { control.kill().await }).await?
    }

    pub(crate) async fn restart_broker(&self) -> Result<()> {
        let props = self.props.clone();
        self.props.to_the_end(async move { props.revive_broker().await }).await??;
        self.fault("the broker is back");
        Ok(())
    }
}

fn decided(id: &str, decided: Decided) -> Result<()> {
    ensure!(decided.count == 1, "{id} should have had one record to decide: {decided:?}");
    Ok(())
}
