//! Gives an envelope to the messages of producers that do not use onceq.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::message::fresh_id;
use crate::{Failure, Message, Reason};

/// The user's own way to read a stranger.
pub(crate) type Adapter = dyn Fn(&mut Message) -> Result<(), Failure> + Send + Sync;

/// Completes `message` as far as it can. It always leaves it with an id.
pub(crate) fn adopt(message: &mut Message, adapter: Option<&Adapter>) -> Result<(), Failure> {
    let is_stranger = message.kind.is_empty() || message.effect_key.is_empty();
    let adapted = adapter.filter(|_| is_stranger).map_or(Ok(()), |adapter| adapt(message, adapter));
    if message.id.is_empty() {
        // Equal messages with one effect key are copies. With none they may not be, so each is kept.
        message.id = if message.effect_key.is_empty() { fresh_id() } else { message.identity().to_string() };
    }
    adapted
}

fn adapt(message: &mut Message, adapter: &Adapter) -> Result<(), Failure> {
    let mut adapted = message.clone();
    catch_unwind(AssertUnwindSafe(|| adapter(&mut adapted)))
        .unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)))
        .map_err(|failure| Failure::because(Reason::Undecodable, format!("the adapter failed: {failure}")))?;
    *message = adapted;
    Ok(())
}
