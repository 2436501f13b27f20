//! What the engine knows of a message's past, in the form that travels with it when there is no store.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use url::form_urlencoded;

use crate::text::tidy;
use crate::{Error, Result};

/// The counters of one copy of a message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Calls of the handler that ended in a failure.
    pub attempts: u32,
    /// Starts that may have ended in a crash.
    pub starts: u32,
    /// No handler starts it before this time.
    pub due: Option<Timestamp>,
    /// Why it is in review, if it is.
    pub verdict: Option<Box<Verdict>>,
    /// Becomes `due` at publishing, by the bus's clock.
    pub(crate) delay: Option<Duration>,
}

impl Progress {
    /// The most that the counters add to a message's size. Backends keep this much free at the first
    /// publish, so that the largest message can still be retried and reviewed.
    pub const MAX_BYTES: usize = 4096;

    /// Printable ASCII, so that every broker carries it as it is.
    pub(super) fn encode(&self) -> String {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("attempts", &self.attempts.to_string());
        form.append_pair("starts", &self.starts.to_string());
        if let Some(due) = self.due {
            form.append_pair("due", &due.to_string());
        }
        if let Some(verdict) = &self.verdict {
            form.append_pair("reason", verdict.reason.as_str());
            form.append_pair("error", &verdict.error);
            form.extend_pairs(verdict.owner.as_ref().map(|owner| ("owner", owner)));
        }
        form.finish()
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        let mut progress = Self::default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "attempts" => progress.attempts = value.parse().ok()?,
                "starts" => progress.starts = value.parse().ok()?,
                "due" => progress.due = Some(value.parse().ok()?),
                "reason" => progress.verdict = Some(Box::new(Verdict::new(value.parse().ok()?, "", None))),
                "error" => progress.verdict.as_mut()?.error = value.into_owned(),
                "owner" => progress.verdict.as_mut()?.owner = Some(value.into_owned()),
                _ => return None,
            }
        }
        Some(progress)
    }
}

/// Why a message stopped, and who should look.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// The class of the cause.
    pub reason: Reason,
    /// The last error.
    pub error: String,
    /// The queue's owner.
    pub owner: Option<String>,
}

impl Verdict {
    /// Cuts the texts so that, percent-encoded, they stay inside [`Progress::MAX_BYTES`].
    pub fn new(reason: Reason, error: &str, owner: Option<&str>) -> Self {
        Self { reason, error: tidy(error, 1000), owner: owner.map(|owner| tidy(owner, 200)) }
    }
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $decision:literal;)*) => {
        /// Why a message is in review.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name in stores, headers and commands.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// What a person must decide.
            pub fn decision(self) -> &'static str {
                match self { $(Self::$variant => $decision,)* }
            }
        }
    };
}

reasons! {
    /// Every attempt ended in a temporary failure.
    AttemptsExhausted = "attempts-exhausted", "Replay it once the cause has passed, or discard it.";
    /// The handler returned an error that it did not name temporary.
    Failed = "failed", "Mend the handler or the payload and replay it, or discard it.";
    /// The handler panicked.
    Panicked = "panicked", "Mend the handler and replay it, or discard it.";
    /// The handler ran past its deadline.
    DeadlineExceeded = "deadline-exceeded", "Find what the handler waited for, then replay or discard it.";
    /// No handler takes this kind.
    UnknownKind = "unknown-kind", "Deploy a handler for this kind and replay it, or discard it.";
    /// No handler takes this schema of the kind.
    UnknownSchema = "unknown-schema", "Deploy a handler for this schema and replay it, or discard it.";
    /// It has no effect key.
    MissingKey = "missing-key", "Publish it again with an effect key, and discard this one.";
    /// Its body or envelope cannot be read.
    Undecodable = "undecodable", "Replay it with a corrected payload, or discard it.";
    /// Its worker died each time that it ran.
    DeliveryLimit = "delivery-limit", "Find why it kills its worker, then replay or discard it.";
    /// Its external effect began, and nobody knows whether it happened.
    OutcomeUnknown = "outcome-unknown", "Check the other side. Discard it as applied if the effect happened; otherwise replay it.";
    /// An earlier sequence number never came.
    SequenceGap = "sequence-gap", "Publish the missing number, or replay this one and skip the gap.";
    /// Its sequence number has already passed.
    StaleSequence = "stale-sequence", "Discard it, and publish it under a new number if it still applies.";
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Reason {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|reason| reason.as_str() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|reason| reason.as_str()).collect();
            Error::invalid(format!("unknown reason {name:?}; the reasons are {}", known.join(", ")))
        })
    }
}
