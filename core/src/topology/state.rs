//! What reconcilers have done so far. A catalogue keeps it as one versioned JSON document per namespace.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::model::Wanted;
use crate::backend::{Address, Existing};
use crate::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    /// Whether the canary was ever made.
    pub(super) canary: bool,
    pub(super) queues: BTreeMap<String, Record>,
}

#[derive(Serialize, Deserialize)]
enum Stored<S> {
    #[serde(rename = "v1")]
    V1(S),
}

impl State {
    pub(super) fn decode(text: Option<&str>) -> Result<Self> {
        let Some(text) = text else { return Ok(Self::default()) };
        let Stored::V1(state) = serde_json::from_str(text).map_err(|cause| {
            Error::invalid("the topology's state is damaged, or was written by a newer onceq")
                .caused_by(cause)
        })?;
        Ok(state)
    }

    pub(super) fn encode(&self) -> String {
        serde_json::to_string(&Stored::V1(self)).expect("its maps have text keys")
    }
}

/// One queue, as it was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) phase: Phase,
    /// The kinds whose route is open.
    pub(super) kinds: BTreeSet<String>,
    pub(super) ordered: bool,
    pub(super) existing: Option<(String, Option<String>)>,
    /// It bears onceq's name, but someone else made it.
    pub(super) foreign: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Phase {
    /// Declared, and not known to exist yet.
    Pending,
    Active,
    Marked {
        since: Timestamp,
        /// When a count first found it empty, if none has found otherwise since.
        empty: Option<Timestamp>,
    },
    /// One reconciler is deleting it, and all others keep off.
    Deleting {
        since: Timestamp,
    },
    /// The record stays with its entry, so that no consumer makes the queue again.
    Removed,
}

impl Record {
    pub(super) fn pending(wanted: &Wanted) -> Self {
        let existing = wanted.existing.clone().map(|Existing { name, group }| (name, group));
        Self {
            phase: Phase::Pending,
            kinds: BTreeSet::new(),
            ordered: wanted.ordered,
            existing,
            foreign: false,
        }
    }

    /// The record to go by. A queue that is not made yet, or no more, follows its entry, and without one
    /// is forgotten. Any other stays as it was made.
    pub(super) fn current(wanted: Option<&Wanted>, record: Option<&Self>) -> Option<Self> {
        let Some(record) = record else { return wanted.map(Self::pending) };
        let is_outdated = match record.phase {
            Phase::Pending => !record.is_like(wanted?),
            Phase::Removed => wanted?.stays(),
            _ => false,
        };
        if is_outdated { wanted.map(Self::pending) } else { Some(record.clone()) }
    }

    pub(super) fn is_like(&self, wanted: &Wanted) -> bool {
        let Self { ordered, existing, .. } = Self::pending(wanted);
        (ordered, &existing) == (self.ordered, &self.existing)
    }

    pub(super) fn address(&self, namespace: &str, name: &str) -> Result<Address> {
        let mut address = Address::new(namespace, name)?.with_order(self.ordered);
        address.existing = self.existing.clone().map(|(name, group)| Existing { name, group });
        Ok(address)
    }

    pub(super) fn in_phase(&self, phase: Phase) -> Self {
        Self { phase, ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_pinned() {
        let since = Timestamp::UNIX_EPOCH;
        let record = Record {
            phase: Phase::Marked { since, empty: None },
            kinds: ["order.placed".to_owned()].into(),
            ordered: true,
            existing: Some(("orders".into(), None)),
            foreign: false,
        };
        let state = State { canary: true, queues: [("billing.orders".to_owned(), record)].into() };
        let text = concat!(
            r#"{"v1":{"canary":true,"queues":{"billing.orders":{"#,
            r#""phase":{"marked":{"since":"1970-01-01T00:00:00Z","empty":null}},"#,
            r#""kinds":["order.placed"],"ordered":true,"existing":["orders",null],"foreign":false}}}}"#,
        );
        assert_eq!(state.encode(), text);
        assert_eq!(State::decode(Some(text)).unwrap(), state);
        let phases = [Phase::Pending, Phase::Active, Phase::Deleting { since }, Phase::Removed];
        assert_eq!(
            serde_json::to_string(&phases).unwrap(),
            r#"["pending","active",{"deleting":{"since":"1970-01-01T00:00:00Z"}},"removed"]"#
        );
        assert!(State::decode(Some(r#"{"v2":{}}"#)).unwrap_err().to_string().contains("newer onceq"));
    }
}
