//! Opens a queue's review where its records are. With a store, the broker may be down.

use std::time::Duration;

use anyhow::{Context, Result};
use onceq::Review;
use tokio::time::timeout;

use crate::options::{Global, needs_store};
use crate::output;

/// How long a broker that is not needed may hold up the command.
const BROKER_PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn open(global: &Global, name: &str) -> Result<Review> {
    let address = global.address(name)?;
    let Some(store) = global.store().await? else {
        let queue = global.existing_queue(name).await?;
        if queue.is_ordered() {
            return Err(needs_store(&format!("the review of the ordered queue {name:?}")));
        }
        return Ok(queue.review());
    };
    let backlogs = store.backlog(Some(&address.qualified())).await?;
    if backlogs.is_empty() {
        global.confirm_queue(name).await?;
    }
    let counted = timeout(BROKER_PATIENCE, uncollected(global, name)).await.context("it does not answer");
    match counted.flatten() {
        Ok(0) => {}
        Ok(count) => output::note(format_args!(
            "note: the broker also holds {} of {name:?}; `onceq review collect` moves them into the store",
            output::count(count, "record"),
        )),
        Err(error) => output::note(format_args!("note: cannot look for records on the broker: {error:#}")),
    }
    Ok(Review::in_store(address, store))
}

async fn uncollected(global: &Global, name: &str) -> Result<u64> {
    let queue = global.existing_queue(name).await?;
    if queue.is_ordered() {
        return Ok(0);
    }
    Ok(queue.bus().backend().count(queue.address()).await?.review)
}
