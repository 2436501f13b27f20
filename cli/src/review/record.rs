//! How a terminal record and the decisions about it look, to a script and to a person.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use onceq::store::Decision;
use onceq::{Record, Timestamp};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::output;

pub(super) const COLUMNS: [&str; 7] =
    ["ID", "EFFECT KEY", "KIND", "REASON", "ATTEMPTS", "SINCE", "LAST ERROR"];
/// `show` has the whole error.
const ERROR_CHARS: usize = 100;

pub(super) fn row(record: &Record) -> [String; 7] {
    let Record { message, reason, attempts, error, since, .. } = record;
    let cut = error.char_indices().nth(ERROR_CHARS).map(|(end, _)| format!("{}…", &error[..end]));
    [
        message.id.clone(),
        message.effect_key.clone(),
        message.kind.clone(),
        reason.to_string(),
        attempts.to_string(),
        since.map(output::time).unwrap_or_default(),
        cut.unwrap_or_else(|| error.clone()),
    ]
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct View<'a> {
    id: &'a str,
    effect_key: &'a str,
    reason: &'a str,
    attempts: u32,
    last_error: &'a str,
    decision: &'a str,
    owner: Option<&'a str>,
    kind: &'a str,
    schema: &'a str,
    sequence_key: Option<&'a str>,
    sequence: Option<u64>,
    since: Option<Timestamp>,
    published: Option<Timestamp>,
    correlation_id: Option<&'a str>,
    batch_id: Option<&'a str>,
    traceparent: Option<&'a str>,
    content_type: &'a str,
    headers: &'a BTreeMap<String, String>,
    extensions: &'a BTreeMap<String, String>,
    #[serde(flatten)]
    payload: Payload<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    decisions: Option<Vec<Decided<'a>>>,
}

impl<'a> View<'a> {
    pub(super) fn new(record: &'a Record, decisions: Option<&'a [Decision]>) -> Self {
        let message = &*record.message;
        Self {
            id: &message.id,
            effect_key: &message.effect_key,
            reason: record.reason.as_str(),
            attempts: record.attempts,
            last_error: &record.error,
            decision: record.reason.decision(),
            owner: record.owner.as_deref(),
            kind: &message.kind,
            schema: &message.schema,
            sequence_key: message.sequence_key.as_deref(),
            sequence: message.sequence,
            since: record.since,
            published: message.time,
            correlation_id: message.correlation_id.as_deref(),
            batch_id: message.batch_id.as_deref(),
            traceparent: message.traceparent.as_deref(),
            content_type: &message.content_type,
            headers: &message.headers,
            extensions: &message.extensions,
            payload: Payload::new(&message.body),
            decisions: decisions.map(|decisions| decisions.iter().map(Decided::new).collect()),
        }
    }

    pub(super) fn print(&self) -> Result<()> {
        let text = |value: Option<&str>| value.unwrap_or_default().to_owned();
        let fields = [
            ("id", self.id.into()),
            ("effect key", self.effect_key.into()),
            ("kind", self.kind.into()),
            ("schema", self.schema.into()),
            ("sequence key", text(self.sequence_key)),
            ("sequence", self.sequence.map(|number| number.to_string()).unwrap_or_default()),
            ("reason", self.reason.into()),
            ("attempts", self.attempts.to_string()),
            ("last error", self.last_error.into()),
            ("decision", self.decision.into()),
            ("owner", text(self.owner)),
            ("published", self.published.map(output::time).unwrap_or_default()),
            ("since", self.since.map(output::time).unwrap_or_default()),
            ("correlation id", text(self.correlation_id)),
            ("batch id", text(self.batch_id)),
            ("traceparent", text(self.traceparent)),
            ("content type", self.content_type.into()),
        ];
        let pair = |label| move |(name, value)| (label, format!("{name}: {value}"));
        let headers =
            self.headers.iter().map(pair("header")).chain(self.extensions.iter().map(pair("extension")));
        let decisions = self.decisions.iter().flatten().flat_map(Decided::fields);
        print_fields(
            fields.into_iter().chain(headers).chain(decisions).chain([("payload", self.payload.text())]),
        )
    }
}

/// A message that has left review.
#[derive(Serialize)]
pub(super) struct Past<'a> {
    id: &'a str,
    decisions: Vec<Decided<'a>>,
}

impl<'a> Past<'a> {
    pub(super) fn new(id: &'a str, decisions: &'a [Decision]) -> Self {
        Self { id, decisions: decisions.iter().map(Decided::new).collect() }
    }

    pub(super) fn print(&self) -> Result<()> {
        print_fields(
            [("id", self.id.into())].into_iter().chain(self.decisions.iter().flat_map(Decided::fields)),
        )
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Decided<'a> {
    action: &'a str,
    time: Option<Timestamp>,
    reason: &'a str,
    skipped_gap: bool,
    note: Option<&'a str>,
    replaced: Option<Payload<'a>>,
}

impl<'a> Decided<'a> {
    fn new(decision: &'a Decision) -> Self {
        Self {
            action: decision.action.as_str(),
            time: decision.time,
            reason: decision.reason.as_str(),
            skipped_gap: decision.skipped_gap,
            note: decision.note.as_deref(),
            replaced: decision.replaced_body.as_deref().map(Payload::new),
        }
    }

    fn fields(&self) -> [(&'static str, String); 3] {
        let time = self.time.map(output::time).unwrap_or_default();
        let gap = if self.skipped_gap { ", skipping a gap" } else { "" };
        [
            ("decided", format!("{time} {} after {}{gap}", self.action, self.reason)),
            ("  note", self.note.unwrap_or_default().into()),
            ("  replaced", self.replaced.as_ref().map(Payload::text).unwrap_or_default()),
        ]
    }
}

/// The name of its field says how the bytes are written.
#[derive(Serialize)]
enum Payload<'a> {
    #[serde(rename = "payload")]
    Json(&'a RawValue),
    #[serde(rename = "payloadText")]
    Text(&'a str),
    #[serde(rename = "payloadBase64")]
    Base64(String),
}

impl<'a> Payload<'a> {
    fn new(body: &'a [u8]) -> Self {
        match str::from_utf8(body) {
            Ok(text) => serde_json::from_str(text).map_or(Self::Text(text), Self::Json),
            Err(_) => Self::Base64(BASE64_STANDARD.encode(body)),
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Json(json) => json.get().into(),
            Self::Text(text) => (*text).into(),
            Self::Base64(encoded) => format!("base64:{encoded}"),
        }
    }
}

/// Leaves out empty values. Further lines of a value are indented, so that none can pose as a field.
fn print_fields(fields: impl Iterator<Item = (&'static str, String)>) -> Result<()> {
    const WIDTH: usize = 16;
    for (label, value) in fields.filter(|(_, value)| !value.is_empty()) {
        let value = output::escape_lines(&value).replace('\n', &format!("\n{:WIDTH$}", ""));
        output::print(format_args!("{label:WIDTH$}{value}"))?;
    }
    output::print("")
}
