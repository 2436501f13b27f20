//! The one rule that turns a logical queue into physical names. Users' messages live under these names,
//! so the rule never changes.

use std::time::Duration;

use uuid::Uuid;

use crate::{Error, Result};

/// SQS allows 80 characters, and the longest suffix takes 14.
const MAX_STEM: usize = 64;
const HASH_DIGITS: usize = 16;
/// Begins the logical name of an internal queue.
pub(crate) const INTERNAL: &str = "internal:";
/// Ends the namespace of internal queues on the broker. No user's namespace has a double dash.
const INTERNAL_NAMESPACE: &str = "--internal";

/// The waits that a broker holds by itself. A longer or odd wait takes several hops.
pub const LADDER: [Duration; 8] = {
    let mut steps = [Duration::ZERO; 8];
    let mut step = 0;
    while step < steps.len() {
        steps[step] = Duration::from_secs(4u64.pow(step as u32));
        step += 1;
    }
    steps
};

/// The longest step of the [`LADDER`] that does not pass `delay`, or else the first.
pub fn ladder_step(delay: Duration) -> Duration {
    LADDER.into_iter().rfind(|step| *step <= delay).unwrap_or(LADDER[0])
}

/// One of the physical queues behind a logical one. An ordered queue keeps its waits in the store, so
/// it has only `Main`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// Takes new messages.
    Main,
    /// Holds a message for about this long or less, then delivers it from `Main`.
    Delay(Duration),
    /// Holds messages that are suspected of killing their worker.
    Isolation,
    /// Holds terminal records.
    Review,
}

/// A queue or topic that someone else made. onceq never creates, changes or deletes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Existing {
    /// The broker's own name for it.
    pub name: String,
    /// Kafka's consumer group. Services that share a topic each have their own.
    pub group: Option<String>,
}

/// Where a logical queue lives on a broker.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    namespace: String,
    queue: String,
    stem: String,
    /// Whether each sequence key reaches one consumer at a time, in the order of publishing.
    pub ordered: bool,
    /// Stands in for [`Part::Main`]. The other parts are still onceq's own.
    pub existing: Option<Existing>,
}

impl Address {
    /// The address of the unordered queue `queue` in `namespace`.
    pub fn new(namespace: &str, queue: &str) -> Result<Self> {
        if namespace.len() > 32 || namespace.contains('.') || !is_plain(namespace) {
            return Err(Error::invalid(format!(
                "{namespace:?} cannot be a namespace: use up to 32 letters, digits and single inner dashes"
            )));
        }
        if !(1..=255).contains(&queue.len()) || queue.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "{queue:?} cannot name a queue: use 1 to 255 bytes with no control character"
            )));
        }
        let (namespace, name) = match queue.strip_prefix(INTERNAL) {
            Some(name) => (format!("{namespace}{INTERNAL_NAMESPACE}"), name),
            None => (namespace.to_owned(), queue),
        };
        let stem = stem(&namespace, &format!(".{name}"));
        Ok(Self { namespace, queue: queue.into(), stem, ordered: false, existing: None })
    }

    /// The queue whose main part a broker lists as `physical`, unless its name was shortened.
    pub(crate) fn from_physical(namespace: &str, physical: &str) -> Option<Self> {
        let dotted = physical.replace('_', ".");
        let name = dotted.strip_prefix(namespace)?;
        let (prefix, name) =
            name.strip_prefix(INTERNAL_NAMESPACE).map_or(("", name), |name| (INTERNAL, name));
        let name = name.strip_prefix('.')?;
        let (name, part) = name.split_once("--").unwrap_or((name, ""));
        let address = Self::new(namespace, &format!("{prefix}{name}")).ok()?.with_order(!part.is_empty());
        dotted.starts_with(&address.name(Part::Main)).then_some(address)
    }

    /// The same queue, ordered or not.
    #[must_use]
    pub fn with_order(mut self, ordered: bool) -> Self {
        self.ordered = ordered;
        self
    }

    /// The namespace on the broker, which holds only letters, digits and dashes. That of an internal queue
    /// ends in `--internal`.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The logical name.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// The name under which a store keeps this queue's rows. It is the same on every broker.
    pub fn qualified(&self) -> String {
        format!("{}.{}", self.namespace.trim_end_matches(INTERNAL_NAMESPACE), self.queue)
    }

    /// The physical name of a part. Unless it is an [`Existing`] one, it holds only letters, digits,
    /// dots and dashes, so a backend may write `_` for a dot without a collision. To the name of an
    /// ordered queue a backend may add up to five characters, such as `.fifo` or a shard's `-3`.
    pub fn name(&self, part: Part) -> String {
        let stem = &self.stem;
        match (part, &self.existing) {
            (Part::Main, Some(existing)) => existing.name.clone(),
            (Part::Main, None) if self.ordered => format!("{stem}--ordered"),
            (Part::Main, None) => stem.clone(),
            (Part::Delay(delay), _) => format!("{stem}--delay-{}s", ladder_step(delay).as_secs()),
            (Part::Isolation, _) => format!("{stem}--isolation"),
            (Part::Review, _) => format!("{stem}--review"),
        }
    }

    /// The parts that [`create`](super::Backend::create) makes. Delay steps are made when first needed.
    pub fn own_parts(&self) -> Vec<Part> {
        let main = self.existing.is_none().then_some(Part::Main);
        let waits = [Part::Isolation, Part::Review].into_iter().filter(|_| !self.ordered);
        main.into_iter().chain(waits).collect()
    }
}

/// A double dash is left for the hash and the parts, so that no name can pose as another's.
fn is_plain(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '.' || c == '-';
    name.chars().all(allowed) && name.split('-').all(|piece| !piece.is_empty())
}

/// `name` begins with its dot.
fn stem(namespace: &str, name: &str) -> String {
    let qualified = format!("{namespace}{name}");
    if qualified.len() <= MAX_STEM && is_plain(name) {
        return qualified;
    }
    let words = name.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let mut readable = format!("{namespace}{}", words.join("-"));
    readable.truncate(MAX_STEM - HASH_DIGITS - 2);
    let hash = Uuid::new_v5(&Uuid::nil(), qualified.as_bytes()).simple().to_string();
    format!("{}--{}", readable.trim_end_matches('-'), &hash[hash.len() - HASH_DIGITS..])
}
