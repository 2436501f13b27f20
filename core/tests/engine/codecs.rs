//! A message survives its attributes and its stored form, and what users have stored stays readable.

use onceq_core::{Message, Progress, Reason, Timestamp, Verdict};
use proptest::collection::{btree_map, vec};
use proptest::option::of;
use proptest::prelude::*;

use crate::support::seeded;

const TEXT: &str = "(?s).{0,12}";

fn reminder() -> Message {
    let message = Message::json("invoice.reminder", "2021-03", "invoice-417", r#"{"invoice":417}"#);
    let mut message = message.with_id("id-1").in_sequence("account-7", 12).with_header("tenant", "a");
    message.time = Some("2021-03-01T08:00:00Z".parse().unwrap());
    message
}

fn attributes(message: &Message) -> Vec<(String, String)> {
    let mut attributes = Vec::new();
    message.attributes(|name, value| attributes.push((name.to_owned(), value.to_owned())));
    attributes
}

fn time() -> impl Strategy<Value = Timestamp> {
    (Timestamp::MIN.as_nanosecond()..=Timestamp::MAX.as_nanosecond())
        .prop_map(|nanos| Timestamp::from_nanosecond(nanos).unwrap())
}

fn progress(text: &'static str) -> impl Strategy<Value = Progress> {
    let verdict = (proptest::sample::select(Reason::ALL), text, of(text))
        .prop_map(|(reason, error, owner)| Box::new(Verdict::new(reason, &error, owner.as_deref())));
    (any::<[u32; 2]>(), of(time()), of(verdict)).prop_map(|([attempts, starts], due, verdict)| {
        let mut progress = Progress::default();
        (progress.attempts, progress.starts, progress.due, progress.verdict) =
            (attempts, starts, due, verdict);
        progress
    })
}

prop_compose! {
    fn message()(
        [id, kind, schema, effect_key, source, content_type] in [TEXT; 6],
        [key, correlation_id, batch_id, traceparent, tracestate] in std::array::from_fn(|_| of(TEXT)),
        (sequence, time, progress) in (any::<Option<u64>>(), of(time()), of(progress(TEXT))),
        (headers, extensions) in (btree_map(TEXT, TEXT, 0..3), btree_map("x[a-z]{1,5}", TEXT, 0..3)),
        body in vec(any::<u8>(), 0..40),
    ) -> Message {
        let mut message = Message::bytes(kind, schema, effect_key, body).with_id(id);
        (message.source, message.content_type) = (source.into(), content_type.into());
        (message.sequence_key, message.sequence, message.time) = (key, sequence, time);
        (message.correlation_id, message.batch_id) = (correlation_id, batch_id);
        (message.traceparent, message.tracestate) = (traceparent, tracestate);
        (message.headers, message.extensions, message.progress) = (headers, extensions, progress.unwrap_or_default());
        message
    }
}

#[test]
fn the_stored_form_is_pinned() {
    let stored = concat!(
        "\x01",
        r#"[{"datacontenttype":"application/json","effectkey":"invoice-417","id":"id-1","onceq":"1","#,
        r#""onceqprogress":"attempts=2&starts=1&due=2021-03-01T08%3A00%3A00Z&reason=failed&error=no+way&owner=ops","#,
        r#""partitionkey":"account-7","schema":"2021-03","sequence":"12","source":"onceq","specversion":"1.0","#,
        r#""time":"2021-03-01T08:00:00Z","type":"invoice.reminder"},{"tenant":"a"}]"#,
        "\n",
        r#"{"invoice":417}"#,
    );
    let mut message = reminder();
    (message.progress.attempts, message.progress.starts, message.progress.due) = (2, 1, message.time);
    message.progress.verdict = Some(Box::new(Verdict::new(Reason::Failed, "no way", Some("ops"))));
    assert_eq!(String::from_utf8(message.to_stored()).unwrap(), stored);
    assert_eq!(Message::from_stored(stored.into()).unwrap(), message);
    assert!(Message::from_stored(stored.replace('\x01', "\x02").into()).is_err());
}

#[test]
fn identity_is_pinned_and_tells_copies_from_other_messages() {
    let identity = reminder().identity();
    assert_eq!(identity.to_string(), "ce1b3880-d884-5bcc-977a-ae49042f9ec8");
    assert_eq!(reminder().with_header("hop", "2").not_before(Timestamp::MAX).identity(), identity);
    let edits: [fn(&mut Message); 7] = [
        |message| message.id.push('x'),
        |message| message.schema.push('x'),
        |message| message.effect_key.push('x'),
        |message| message.sequence_key = None,
        |message| message.sequence = Some(13),
        |message| message.body = "{}".into(),
        |message| (message.id, message.kind) = ("id-1invoice".into(), ".reminder".into()),
    ];
    for edit in edits {
        let mut other = reminder();
        edit(&mut other);
        assert_ne!(other.identity(), identity, "{other:?}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_comes_back_from_its_attributes(message in message()) {
        let mut read = Message::default();
        (read.headers, read.body) = (message.headers.clone(), message.body.clone());
        attributes(&message).iter().for_each(|(name, value)| read.set_attribute(name, value));
        prop_assert_eq!(read, message);
    }

    #[test]
    fn a_message_comes_back_from_a_store(message in message()) {
        prop_assert_eq!(Message::from_stored(message.to_stored()).unwrap(), message);
    }

    #[test]
    fn an_attribute_that_cannot_be_read_is_passed_on_as_it_came(
        name in "specversion|onceq|time|sequence|onceqprogress",
        value in "x.{0,8}",
    ) {
        let mut message = reminder();
        message.set_attribute(&name, &value);
        let passed_on: Vec<_> = attributes(&message).into_iter().filter(|(known, _)| *known == name).collect();
        prop_assert_eq!(passed_on, [(name, value)]);
    }

    #[test]
    fn a_stored_message_cut_in_its_envelope_is_refused(message in message(), at: prop::sample::Index) {
        let mut stored = message.to_stored();
        stored.truncate(at.index(stored.len() - message.body.len()));
        prop_assert!(Message::from_stored(stored).is_err());
    }

    #[test]
    fn progress_is_printable_and_fits_its_headroom(progress in progress("[&%\n\u{85}é😀]{1000}|%{1100}")) {
        let mut message = Message::default();
        message.progress = progress;
        let (name, value) = attributes(&message).pop().unwrap();
        prop_assert_eq!(name, "onceqprogress");
        // A broker adds the name, and some framing.
        prop_assert!(value.len() + 100 <= Progress::MAX_BYTES && value.bytes().all(|byte| byte.is_ascii_graphic()));
    }
}
