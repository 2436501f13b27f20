//! Says how a queue on the broker differs from what it should be.

use lapin::types::FieldTable;
use serde_json::Value;

use crate::codec::to_json;
use crate::management::QueueInfo;

/// Settings that remove, refuse or reorder messages. Policies use these names; arguments add `x-`.
const HARMFUL: [&str; 6] =
    ["message-ttl", "expires", "max-length", "max-length-bytes", "max-priority", "delayed-retry-type"];

/// For one of onceq's own queues, which should have exactly the `wanted` arguments.
pub(crate) fn of_own(queue: &QueueInfo, wanted: &FieldTable) -> Vec<String> {
    let mut drift = Drift::common(queue);
    for (argument, value) in wanted {
        let (name, value) = (argument.as_str().trim_start_matches("x-"), to_json(value));
        if name != "queue-type" {
            drift.compare(name, Some(&value));
        } else if value != queue.queue_type {
            drift.note(format!("is a {} queue; the type should be {value}", queue.queue_type));
        }
    }
    let others = HARMFUL.into_iter().chain(["single-active-consumer"]);
    others
        .filter(|name| !wanted.contains_key(&format!("x-{name}")))
        .for_each(|name| drift.compare(name, None));
    drift.found
}

/// For someone else's queue, where only what breaks the contract counts.
pub(crate) fn of_existing(queue: &QueueInfo, ordered: bool) -> Vec<String> {
    let mut drift = Drift::common(queue);
    HARMFUL.into_iter().for_each(|name| drift.compare(name, None));
    if ordered {
        drift.compare("single-active-consumer", Some(&true.into()));
    }
    if queue.queue_type == "quorum" {
        drift.compare("delivery-limit", Some(&crate::layout::UNREACHABLE.into()));
    }
    drift.found
}

struct Drift<'a> {
    queue: &'a QueueInfo,
    found: Vec<String>,
}

impl<'a> Drift<'a> {
    fn common(queue: &'a QueueInfo) -> Self {
        let mut drift = Self { queue, found: Vec::new() };
        if !queue.durable {
            drift.note("is transient; it should be durable".into());
        }
        if queue.auto_delete {
            drift.note("deletes itself after its last consumer; it should stay".into());
        }
        drift
    }

    fn compare(&mut self, name: &str, wanted: Option<&Value>) {
        let show = |value: Option<&Value>| value.map_or("unset".into(), Value::to_string);
        let argument = self.queue.arguments.get(&format!("x-{name}"));
        let policy = self.queue.policy.get(name);
        // A policy can supply an argument that the queue was declared without.
        if argument.or(policy.filter(|_| policy == wanted)) != wanted {
            self.note(format!("has x-{name} {}; it should be {}", show(argument), show(wanted)));
        }
        if policy.is_some() && policy != wanted {
            self.note(format!("has {name} {} from a policy; it should be {}", show(policy), show(wanted)));
        }
    }

    fn note(&mut self, difference: String) {
        self.found.push(format!("{} {difference}", self.queue.name));
    }
}
