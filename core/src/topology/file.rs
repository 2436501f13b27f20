//! Reads a topology from TOML.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use super::{Entry, Topology};
use crate::backend::Existing;
use crate::text::tidy;
use crate::{Error, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    systems: BTreeMap<String, System>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `subscriptions` or `internal`")]
struct System {
    #[serde(default)]
    subscriptions: Vec<Spanned<Line>>,
    #[serde(default)]
    internal: Vec<Spanned<Line>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { kind = \"…\" } or { queue = \"…\" }")]
struct Line {
    kind: Option<String>,
    queue: Option<String>,
    #[serde(default)]
    ordered: bool,
    existing: Option<String>,
    group: Option<String>,
    #[serde(default)]
    remove: bool,
}

impl Topology {
    /// Reads a TOML file. An error names the file, the line and the field.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = std::fs::read_to_string(path);
        let text = text.map_err(|cause| Error::invalid("cannot read it").caused_by(cause));
        text.and_then(|text| Self::from_toml(&text)).map_err(|error| error.context(path.display()))
    }

    /// Parses TOML text. A key that it does not know is an error.
    pub fn from_toml(text: &str) -> Result<Self> {
        let at = |offset: usize, error: Error| {
            let number = text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
            let line = text.lines().nth(number).unwrap_or_default().trim();
            error.context(format_args!("line {}, `{}`", number + 1, tidy(line, 120)))
        };
        let file: File = toml::from_str(text).map_err(|error| {
            at(error.span().unwrap_or_default().start, Error::invalid(tidy(error.message(), 400)))
        })?;
        let mut topology = Self::default();
        for (system, System { subscriptions, internal }) in file.systems {
            for (lines, internal) in [(subscriptions, false), (internal, true)] {
                for line in lines {
                    let offset = line.span().start;
                    let entry = line.into_inner().entry(&system, internal);
                    entry.and_then(|entry| topology.add(entry)).map_err(|error| at(offset, error))?;
                }
            }
        }
        Ok(topology)
    }
}

impl Line {
    fn entry(self, system: &str, internal: bool) -> Result<Entry> {
        let Self { kind, queue, ordered, existing, group, remove } = self;
        let queue = match (internal, &kind, queue) {
            (false, Some(kind), queue) => queue.unwrap_or_else(|| kind.clone()),
            (true, None, Some(queue)) => queue,
            (false, None, _) => return Err(Error::invalid("a subscription needs a `kind`")),
            (true, ..) => {
                return Err(Error::invalid("an internal queue needs a `queue`, and takes no `kind`"));
            }
        };
        if group.is_some() && existing.is_none() {
            return Err(Error::invalid("`group` needs `existing`, the topic that the group reads"));
        }
        let existing = existing.map(|name| Existing { name, group });
        Ok(Entry { system: system.into(), queue, kind, ordered, existing, remove })
    }
}
