//! Which exchange and queues stand behind an address, and with which arguments. Users' messages live
//! under these rules, so they never change.

use lapin::types::{AMQPValue, FieldTable, ShortString};
use onceq_core::backend::{Address, LADDER, Part, ladder_step};
use onceq_core::{Error, Message, Result};

const SHARDS: u32 = 8;
/// Stands for "no limit". With no delivery limit at all, RabbitMQ 4 discards after 20 deliveries; with
/// -1, it requeues at the tail and RabbitMQ 3 discards at once.
pub(crate) const UNREACHABLE: i32 = i32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Profile {
    Quorum,
    Classic,
}

impl Profile {
    pub(crate) fn queue_type(self) -> &'static str {
        match self {
            Self::Quorum => "quorum",
            Self::Classic => "classic",
        }
    }

    /// What the queues of one of onceq's own parts are declared with.
    pub(crate) fn arguments(self, queue: &Address, part: Part) -> FieldTable {
        let text = |value: &str| AMQPValue::LongString(value.into());
        let mut table = FieldTable::default();
        let mut set = |name: &str, value| _ = table.insert(name.into(), value);
        set("x-queue-type", text(self.queue_type()));
        if self == Self::Quorum {
            // The clock runs while a message waits in the prefetch buffer. RabbitMQ 4.3 refuses this
            // argument on a classic queue.
            set("x-consumer-timeout", UNREACHABLE.into());
            set("x-delivery-limit", UNREACHABLE.into());
            // A length limit from a policy then refuses new messages instead of dropping old ones.
            // At-least-once dead-lettering needs it too.
            set("x-overflow", text("reject-publish"));
        }
        if queue.ordered {
            set("x-single-active-consumer", true.into());
        }
        if let Part::Delay(delay) = part {
            set("x-message-ttl", (ladder_step(delay).as_millis() as i64).into());
            set("x-dead-letter-strategy", text("at-least-once"));
            set("x-dead-letter-exchange", text(&Route::to(queue, Part::Main).exchange));
            set("x-dead-letter-routing-key", text(&queue.name(Part::Main)));
        }
        table
    }
}

pub(crate) fn exchange(namespace: &str) -> String {
    format!("{namespace}.queues")
}

/// Whether onceq made this part, and so may declare, bind and delete it.
pub(crate) fn is_own(queue: &Address, part: Part) -> bool {
    part != Part::Main || queue.existing.is_none()
}

pub(crate) fn names(queue: &Address, part: Part) -> Vec<String> {
    let name = queue.name(part);
    if queue.ordered && part == Part::Main && is_own(queue, part) {
        (0..SHARDS).map(|shard| format!("{name}-{shard}")).collect()
    } else {
        vec![name]
    }
}

/// Every physical queue that may stand behind an address. Delay steps come before the main part, which
/// is the way that messages move by themselves.
pub(crate) fn all_names(queue: &Address) -> Vec<(Part, String)> {
    let waits = LADDER.into_iter().map(Part::Delay).chain([Part::Isolation, Part::Review]);
    let parts = waits.filter(|_| !queue.ordered).chain([Part::Main]);
    parts.flat_map(|part| names(queue, part).into_iter().map(move |name| (part, name))).collect()
}

/// A name in the form that AMQP sends. Only that of an existing queue can be unfit.
pub(crate) fn short(name: &str) -> Result<ShortString> {
    if name.is_empty() || !lapin::types::is_sendable_short_string(name) {
        return Err(Error::invalid(format!("{name:?} cannot name a RabbitMQ queue: use 1 to 255 bytes")));
    }
    Ok(name.into())
}

/// The way to one part.
#[derive(Debug)]
pub(crate) struct Route {
    /// Empty for the default exchange.
    pub exchange: String,
    /// Each queue is bound by its own name.
    pub queues: Vec<String>,
}

impl Route {
    pub(crate) fn to(queue: &Address, part: Part) -> Self {
        let exchange = if is_own(queue, part) { exchange(queue.namespace()) } else { String::new() };
        Self { exchange, queues: names(queue, part) }
    }

    pub(crate) fn key(&self, message: &Message) -> &str {
        let [only] = &self.queues[..] else {
            // CRC-32, because producers in any language have it at hand.
            let key = message.sequence_key.as_ref().unwrap_or(&message.id);
            return &self.queues[(crc32fast::hash(key.as_bytes()) % SHARDS) as usize];
        };
        only
    }
}
