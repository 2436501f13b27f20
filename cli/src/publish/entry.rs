//! One object of the input as a message, or the line and field of its mistake.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, anyhow};
use onceq::Message;
use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::split::{Object, Point};
use crate::output::escape;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry<'a> {
    id: Option<String>,
    kind: String,
    effect_key: String,
    sequence_key: Option<String>,
    sequence: Option<Sequence>,
    schema: Option<String>,
    #[serde(borrow)]
    payload: &'a RawValue,
    headers: Option<Headers>,
    correlation_id: Option<String>,
    batch_id: Option<String>,
    traceparent: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number from 0 up, with no quotes")]
enum Sequence {
    Number(u64),
}

/// A map that refuses a repeated name, where serde's own would keep the last.
#[derive(Default)]
struct Headers(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Headers {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            if self.0.insert(name.clone(), value).is_some() {
                return Err(A::Error::custom(format_args!("duplicate header `{name}`")));
            }
        }
        Ok(self)
    }
}

pub(super) fn parse(object: &Object) -> Result<Message> {
    let text = str::from_utf8(object.text).map_err(|error| {
        let breaks = object.text[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("line {}: the text is not UTF-8; save the file as UTF-8", object.start.line + breaks as u64)
    })?;
    let entry: Entry = serde_json::from_str(text).map_err(|error| explain(object, &error))?;
    let payload = entry.payload.get();
    let schema = entry.schema.map_or_else(|| own_schema(payload), Ok).map_err(|error| {
        anyhow!("line {}, field `payload.schema`: {}", object.start.line, without_place(&error))
    })?;

    // In JSON a carriage return can only be spacing, which depends on where the file was saved.
    let mut message = Message::json(entry.kind, schema, entry.effect_key, payload.replace('\r', ""));
    message.id = entry.id.unwrap_or(message.id);
    message.sequence_key = entry.sequence_key;
    message.sequence = entry.sequence.map(|Sequence::Number(number)| number);
    message.headers = entry.headers.unwrap_or_default().0;
    message.correlation_id = entry.correlation_id;
    message.batch_id = entry.batch_id;
    message.traceparent = entry.traceparent;
    Ok(message)
}

/// The payload's field `schema`, if that is a string or a number.
fn own_schema(payload: &str) -> serde_json::Result<String> {
    #[derive(Deserialize)]
    struct Versioned<'a> {
        #[serde(borrow)]
        schema: Option<&'a RawValue>,
    }
    let schema =
        if payload.starts_with('{') { serde_json::from_str::<Versioned>(payload)?.schema } else { None };
    match schema.map(RawValue::get) {
        Some(string) if string.starts_with('"') => serde_json::from_str(string),
        Some(number) if number.starts_with(|c: char| c.is_ascii_digit()) => Ok(number.into()),
        _ => Ok(String::new()),
    }
}

fn explain(object: &Object, error: &serde_json::Error) -> anyhow::Error {
    // Tracking the path costs time, so it is done only now, in a second parse.
    let mut again = serde_json::Deserializer::from_slice(object.text);
    let path = serde_path_to_error::deserialize::<_, Entry>(&mut again).err().map(|e| e.path().to_string());
    let field = path.filter(|path| path != "." && path != "?").map(|path| format!(", field `{path}`"));

    let (start, line, column) = (object.start, error.line().max(1) as u64, error.column() as u64);
    let column = if line == 1 { start.column - 1 + column } else { column };
    let at = Point { line: start.line + line - 1, column: column.max(1) };
    let mut text = format!("{at}{}: {}", field.unwrap_or_default(), without_place(error));
    if line > 1 {
        text += &format!(" (the message begins on line {})", start.line);
    }
    if object.text.contains(&0) {
        text += "; if the file is UTF-16 with no byte-order mark, save it as UTF-8";
    }
    anyhow!(escape(&text))
}

/// Serde counts lines from the start of the object, not of the file.
fn without_place(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause).to_owned()
}
