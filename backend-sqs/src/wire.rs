//! A message as SQS carries it: the payload as the body, and all else in one attribute. SQS allows ten,
//! so an attribute for each field would leave no room for a stranger's headers.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use aws_sdk_sqs::types::MessageAttributeValue;
use base64::prelude::{BASE64_STANDARD, Engine};
use onceq_core::{Error, ErrorKind, Message, Progress, Result};
use serde::{Deserialize, Serialize};

/// AWS's limit for one message with its attributes, and for all messages of one request.
pub(crate) const MAX_BYTES: usize = 1024 * 1024;
pub(crate) const ATTRIBUTE: &str = "onceq";
pub(crate) const ATTRIBUTE_TYPE: &str = "String";
const VERSION: u32 = 1;
/// SQS refuses an empty body.
const PLACEHOLDER: &str = "-";

/// The value of the [`ATTRIBUTE`].
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Head<'a> {
    v: u32,
    #[serde(default)]
    attributes: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    headers: Cow<'a, BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Marker>,
}

/// Says that the body is not the payload as it stands.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Marker {
    Base64,
    Empty,
}

/// A message that SQS takes.
pub(crate) struct Encoded<'a> {
    pub(crate) head: String,
    pub(crate) body: Cow<'a, str>,
}

impl Encoded<'_> {
    /// The size by AWS's count, which includes each attribute's name and type.
    pub(crate) fn size(&self) -> usize {
        ATTRIBUTE.len() + ATTRIBUTE_TYPE.len() + self.head.len() + self.body.len()
    }
}

pub(crate) fn check(message: &Message) -> Result<()> {
    encode_within(message, MAX_BYTES - Progress::MAX_BYTES).map(drop)
}

pub(crate) fn encode(message: &Message) -> Result<Encoded<'_>> {
    encode_within(message, MAX_BYTES)
}

fn encode_within(message: &Message, limit: usize) -> Result<Encoded<'_>> {
    let too_large = |size: usize, form: &str| {
        let text = format!("the message takes {size} bytes {form}; the limit on SQS is {limit}");
        Error::new(ErrorKind::TooLarge, text)
    };
    if message.body.len() > limit {
        return Err(too_large(message.body.len(), "for its body alone"));
    }
    let (body, marker) = match str::from_utf8(&message.body) {
        Ok("") => (PLACEHOLDER.into(), Some(Marker::Empty)),
        Ok(text) if text.chars().all(is_allowed) => (text.into(), None),
        _ => (BASE64_STANDARD.encode(&message.body).into(), Some(Marker::Base64)),
    };
    let mut attributes = BTreeMap::new();
    message.attributes(|name, value| drop(attributes.insert(name.into(), value.into())));
    let head = Head { v: VERSION, attributes, headers: Cow::Borrowed(&message.headers), body: marker };
    let head = serde_json::to_string(&head)
        .map_err(|cause| Error::invalid("cannot encode the envelope").caused_by(cause))?;
    // JSON escapes every other character that SQS refuses.
    let head = head.replace('\u{fffe}', "\\ufffe").replace('\u{ffff}', "\\uffff");

    let encoded = Encoded { head, body };
    match (encoded.size(), marker) {
        (size, _) if size <= limit => Ok(encoded),
        (size, Some(Marker::Base64)) => Err(too_large(size, "with its envelope and its body in base64")),
        (size, _) => Err(too_large(size, "with its envelope")),
    }
}

fn is_allowed(c: char) -> bool {
    matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

/// Reads what any producer sent. What cannot be understood is kept, so that review shows it.
pub(crate) fn decode(body: String, mut attributes: BTreeMap<String, MessageAttributeValue>) -> Message {
    let mut message = Message::default();
    message.body = body.into();
    let head = attributes.remove(ATTRIBUTE);
    let mut seen = HashSet::new();
    for (name, value) in attributes {
        match envelope_name(&name).filter(|name| seen.insert(name.clone())) {
            Some(name) => message.set_attribute(&name, &text(&value)),
            None => drop(message.headers.insert(name, text(&value).into_owned())),
        }
    }
    if let Some(head) = head.as_ref().map(text)
        && unpack(&head, &mut message).is_none()
    {
        // The engine sends a message with this extension to review.
        message.set_attribute(ATTRIBUTE, &head);
    }
    message
}

fn unpack(head: &str, message: &mut Message) -> Option<()> {
    let head = serde_json::from_str::<Head>(head).ok().filter(|head| head.v == VERSION)?;
    match head.body {
        Some(Marker::Base64) => message.body = BASE64_STANDARD.decode(&message.body).ok()?.into(),
        Some(Marker::Empty) if message.body == PLACEHOLDER => message.body.clear(),
        Some(Marker::Empty) => return None,
        None => {}
    }
    head.attributes.iter().for_each(|(name, value)| message.set_attribute(name, value));
    message.headers.extend(head.headers.into_owned());
    Some(())
}

/// The CloudEvents attribute that a plain SQS attribute stands for, if any.
fn envelope_name(name: &str) -> Option<String> {
    let name = name.to_ascii_lowercase();
    match name.split_at_checked(3) {
        Some(("ce_" | "ce-", rest)) if !rest.is_empty() => Some(rest.into()),
        _ => (name == "content-type").then(|| "datacontenttype".into()),
    }
}

fn text(value: &MessageAttributeValue) -> Cow<'_, str> {
    match value.binary_value() {
        Some(bytes) => Message::header_text(bytes.as_ref()),
        None => value.string_value().unwrap_or_default().into(),
    }
}

#[cfg(test)]
mod tests {
    use onceq_core::{Reason, Verdict};
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;

    const TEXT: &str = "(?s)(.|[\\x00-\\x1f\u{fffe}\u{ffff}\"\\\\]){1,12}";

    fn decode_plain<'a>(body: &str, attributes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Message {
        let string = |text| MessageAttributeValue::builder().data_type("String").string_value(text).build();
        let attributes = attributes.into_iter().map(|(name, value)| (name.into(), string(value).unwrap()));
        decode(body.into(), attributes.collect())
    }

    fn round_trip(message: &Message) -> Message {
        let encoded = encode(message).unwrap();
        // The ranges as the API reference lists them.
        let legal =
            |c| matches!(c as u32, 9 | 10 | 13 | 0x20..=0xD7FF | 0xE000..=0xFFFD | 0x10000..=0x10FFFF);
        assert!(!encoded.body.is_empty() && encoded.body.chars().chain(encoded.head.chars()).all(legal));
        decode_plain(&encoded.body, [(ATTRIBUTE, &*encoded.head)])
    }

    #[test]
    fn the_format_is_pinned() {
        let message = Message::bytes("k", "s", "e", &b"\xff"[..]).with_id("i").with_header("h", "1");
        let encoded = encode(&message).unwrap();
        assert_eq!(encoded.body, "/w==");
        assert_eq!(
            encoded.head,
            concat!(
                r#"{"v":1,"attributes":{"datacontenttype":"application/octet-stream","effectkey":"e","id":"i","#,
                r#""onceq":"1","schema":"s","source":"onceq","specversion":"1.0","type":"k"},"#,
                r#""headers":{"h":"1"},"body":"base64"}"#
            )
        );
        let empty = Message::json("k", "s", "e", "");
        let empty = encode(&empty).unwrap();
        assert!(empty.body == "-" && empty.head.ends_with(r#""body":"empty"}"#));
    }

    #[test]
    fn the_largest_message_still_fits_with_the_longest_verdict() {
        let sized = |bytes| Message::json("k", "s", "e", "x".repeat(bytes));
        let largest = MAX_BYTES - Progress::MAX_BYTES - (encode(&sized(1)).unwrap().size() - 1);
        assert_eq!(check(&sized(largest + 1)).unwrap_err().kind(), ErrorKind::TooLarge);
        let mut message = sized(largest);
        check(&message).unwrap();
        let long = "é".repeat(2000);
        message.progress.attempts = u32::MAX;
        message.progress.verdict = Some(Verdict::new(Reason::AttemptsExhausted, &long, Some(&long)).into());
        assert_eq!(round_trip(&message), message);
    }

    #[test]
    fn a_head_that_cannot_be_read_is_kept_with_the_body() {
        let heads =
            [r#"{"v":2}"#, r#"{"v":1,"body":"base64"}"#, r#"{"v":1,"body":"empty"}"#, r#"{"v":1,"x":0}"#];
        for head in heads {
            let message = decode_plain("not base64", [(ATTRIBUTE, head)]);
            assert_eq!((&*message.extensions[ATTRIBUTE], &*message.body), (head, &b"not base64"[..]));
            assert_eq!(round_trip(&message), message);
        }
    }

    #[test]
    fn plain_cloudevents_attributes_are_read() {
        let attributes = [("ce-id", "1"), ("ce_id", "2"), ("CE_Type", "k"), ("Content-Type", "text/plain")];
        let message = decode_plain("x", attributes);
        assert_eq!((&*message.id, &*message.kind, &*message.content_type), ("1", "k", "text/plain"));
        assert_eq!(message.headers, [("ce_id".into(), "2".into())].into());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_message_comes_back_intact(
            (kind, key) in (TEXT, TEXT),
            headers in btree_map(TEXT, TEXT, 0..14),
            body in prop_oneof![vec(any::<u8>(), 0..4), TEXT.prop_map(String::into_bytes), Just(b"-".to_vec())],
        ) {
            let mut message = Message::json(kind, "s", key.clone(), body).in_sequence(key, 3);
            message.headers = headers;
            prop_assert_eq!(round_trip(&message), message);
        }

        #[test]
        fn a_strangers_message_survives_another_hop(
            attributes in btree_map("(ce[_-])?(id|time|sequence|onceq|onceqprogress|[a-z]{1,3})", ".{1,9}", 0..=10),
            body in ".{1,20}",
        ) {
            let message = decode_plain(&body, attributes.iter().map(|(name, value)| (&**name, &**value)));
            prop_assert_eq!(round_trip(&message), message);
        }
    }
}
