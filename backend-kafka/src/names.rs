//! The consumer groups and delay topics of a queue. Commits live under these names, so they never change.

use std::time::Duration;

use onceq_core::backend::{Address, LADDER, Part};

/// A topic's group has the topic's name. The delay steps share one apart from the main part's: the
/// assignor counts partitions, and could give one consumer all the steps and another all the work.
pub(crate) fn group(queue: &Address, part: Part) -> String {
    match (part, &queue.existing) {
        (Part::Main, Some(existing)) => existing.group.clone().unwrap_or_else(|| queue.qualified()),
        (Part::Delay(_), _) => queue.name(Part::Delay(LADDER[0])).trim_end_matches("-1s").to_owned(),
        _ => queue.name(part),
    }
}

/// Each delay step that the queue may have, with its topic.
pub(crate) fn steps(queue: &Address) -> Vec<(Duration, String)> {
    let steps = LADDER.into_iter().filter(|_| !queue.ordered);
    steps.map(|step| (step, queue.name(Part::Delay(step)))).collect()
}
