//! Structured CloudEvents, through a consumer and through the pull interface.

use std::time::Duration;

use onceq::testing::Kit;
use onceq::{Failure, Message, Pull, Reason, Received, Replay, Select};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::support::*;

const STRUCTURED: &str = "application/cloudevents+json";
const HEAD: &str =
    r#""specversion":"1.0","id":"e1","source":"/bank","type":"account.change","effectkey":"k""#;

fn event(more: &str) -> String {
    format!("{{{HEAD},{more}}}")
}

/// A valid event with these members set.
fn altered(members: Value) -> String {
    let mut event: Value = serde_json::from_str(&event(r#""schema":"1""#)).unwrap();
    event.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    event.to_string()
}

async fn handle(message: Message) -> Result<Message, onceq::Record> {
    let kit = Kit::new("events").await.unwrap();
    inject(kit.queue(), [message]).await;
    match consume(&kit, |consumer| consumer).await {
        (handled, records) if handled.len() == 1 && records.is_empty() => Ok(Message::clone(&handled[0])),
        (handled, records) if handled.is_empty() && records.len() == 1 => Err(records[0].clone()),
        other => panic!("one message came to {other:?}"),
    }
}

#[tokio::test]
async fn attributes_become_the_envelope_and_outrank_the_transports() {
    let body = event(
        r#""schema":"1","partitionkey":"north","sequence":9007199254740993,"time":"2024-02-29t23:30:00.5+01:00",
           "subject":"a\u00e9","urgent":true,"dataschema":null,"data":{}"#,
    );
    let mut sent =
        stranger(STRUCTURED, body).with_id("outer").in_sequence("outer", None).with_header("h", "1");
    sent.set_attribute("time", "unreadable");
    sent.set_attribute("correlationid", "c");

    let mut expected = Message::json("account.change", "1", "k", "{}").with_id("e1").with_header("h", "1");
    expected = expected.in_sequence("north", 9_007_199_254_740_993);
    expected.source = "/bank".into();
    expected.time = Some("2024-02-29T22:30:00.5Z".parse().unwrap());
    expected.correlation_id = Some("c".into());
    expected.extensions = [("subject".into(), "aé".into()), ("urgent".into(), "true".into())].into();
    assert_eq!(handle(sent).await.unwrap(), expected);
}

#[tokio::test]
async fn data_becomes_the_body() {
    let numbers = "{ \"b\": 0.10000000000000000001, \"a\": [1E400, 18446744073709551616, -0.0] }";
    let cases: [(&str, &str, &[u8]); 9] = [
        (&format!(r#""data": {numbers} "#), "application/json", numbers.as_bytes()),
        (r#""data":"a\n""#, "application/json", br#""a\n""#),
        (r#""data":null"#, "application/json", b"null"),
        (r#""datacontenttype":"Application/LD+JSON; v=1","data":"a""#, "Application/LD+JSON; v=1", b"\"a\""),
        (r#""datacontenttype":"text/plain","data":"a\n\u00e9""#, "text/plain", "a\né".as_bytes()),
        (r#""datacontenttype":"text/plain","data":null"#, "text/plain", b""),
        (r#""data_base64":"AP\/+""#, "", b"\x00\xff\xfe"),
        (
            r#""datacontenttype":"application/json","data":null,"data_base64":"e30=""#,
            "application/json",
            b"{}",
        ),
        (r#""data_base64":null"#, "", b""),
    ];
    for (members, content_type, body) in cases {
        let handled = handle(stranger(STRUCTURED, event(members))).await.unwrap();
        assert_eq!((&*handled.content_type, &*handled.body), (content_type, body), "{members}");
    }
}

#[tokio::test]
async fn the_content_type_decides_and_with_none_the_body_does() {
    let body = event(r#""data":7"#);
    for content_type in [STRUCTURED, "Application/CloudEvents+JSON ; charset=UTF-8", ""] {
        assert_eq!(handle(stranger(content_type, body.clone())).await.unwrap().body, "7");
    }
    let plain = r#"{"inner":{"specversion":"1.0"}}"#;
    for (content_type, body) in [("application/json", &*body), ("", plain), ("", "specversion")] {
        let record = handle(stranger(content_type, body.to_owned())).await.unwrap_err();
        assert_eq!((record.reason, &*record.message.body), (Reason::UnknownKind, body.as_bytes()));
    }
    let mut enveloped = Message::json("archive", "1", "k", body.clone());
    enveloped.content_type = "".into();
    assert_eq!(handle(enveloped).await.unwrap().body, body);
}

#[tokio::test]
async fn an_invalid_event_goes_to_review_as_it_came() {
    let times = ["2024-02-30T10:00:00Z", "2024-02-01T10:00Z", "2024-02-01T10:00:00", "2024-02-01T10:00:00.Z"];
    let zones = ["+24:00", "+01:60", "+01", "+0100", "é"].map(|zone| format!("2024-02-01T10:00:00{zone}"));
    let times = times.map(String::from).into_iter().chain(zones);
    let cases = [
        (json!({"id": null}), "it has no id"),
        (json!({"source": null}), "it has no source"),
        (json!({"type": ""}), "type must be a string that is not empty"),
        (json!({"id": 7}), "id must be a string"),
        (json!({"specversion": "0.3"}), "specversion must be \"1.0\""),
        (json!({"effectKey": "k"}), "name \"effectKey\""),
        (json!({"weight": 0.5}), "weight must be a string, a boolean or an integer"),
        (json!({"tags": []}), "tags must be"),
        (json!({"datacontenttype": "json"}), "must be a media type"),
        (json!({"datacontenttype": STRUCTURED, "data": {}}), "another structured event"),
        (json!({"datacontenttype": "text/plain", "data": {}}), "data must be a string"),
        (json!({"data": 1, "data_base64": "MQ=="}), "both data and data_base64"),
        (json!({"data_base64": "*"}), "base64"),
    ];
    let cases = cases.into_iter().chain(times.map(|time| (json!({"time": time}), "RFC 3339")));
    let no_objects = ["", "[]", "{\"id\":"].map(|body| (body.to_owned(), "no JSON object"));
    for (body, cause) in cases.map(|(members, cause)| (altered(members), cause)).chain(no_objects) {
        let sent = stranger(STRUCTURED, body.clone()).with_id("outer").with_header("h", "1");
        let record = handle(sent.clone()).await.expect_err(&body);
        assert_eq!((record.reason, &*record.message), (Reason::Undecodable, &sent));
        assert!(record.error.contains(cause), "{body}: {}", record.error);
    }
}

#[tokio::test]
async fn an_invalid_event_is_corrected_and_replayed_under_its_first_id() {
    let kit = Kit::new("events").await.unwrap();
    inject(kit.queue(), [stranger("", altered(json!({"time": "noon"})))]).await;
    let (_, records) = consume(&kit, |consumer| consumer).await;
    let listed = Select::id(&records[0].message.id);
    let how = Replay { payload: Some(event(r#""data":7"#).into()), ..Replay::default() };
    kit.review().replay(&listed, &how).await.unwrap();
    let outcome = kit.run(|consumer| consumer.on(async |_: Change| Ok(()))).await.unwrap();
    assert_eq!(outcome.records[0].reason, Reason::UnknownSchema);

    assert_eq!(kit.review().replay(&listed, &Replay::default()).await.unwrap().count, 1);
    let (handled, records) = consume(&kit, |consumer| consumer).await;
    assert_eq!((handled.len(), &*handled[0].body, records.len()), (1, &b"7"[..], 0));
}

#[tokio::test]
async fn events_with_no_effect_key_each_go_to_review_though_two_sources_use_one_id() {
    let kit = Kit::new("events").await.unwrap();
    let from = |source| stranger(STRUCTURED, altered(json!({"effectkey": null, "source": source})));
    inject(kit.queue(), ["/a", "/b"].map(from)).await;
    let (_, records) = consume(&kit, |consumer| consumer).await;
    let found: Vec<_> = records.iter().map(|record| (record.reason, &*record.message.source)).collect();
    assert_eq!(found, [(Reason::MissingKey, "/a"), (Reason::MissingKey, "/b")]);
}

#[tokio::test(start_paused = true)]
async fn with_no_store_a_retried_event_is_unwrapped_once() {
    let queue = onceq::connect("memory://").await.unwrap().queue("events").await.unwrap();
    let data = json!({"account": "north", "number": 1, "specversion": "of the data"});
    inject(&queue, [stranger("", altered(json!({"data": data})))]).await;
    let flaky =
        async |it: Received<Change>| if it.attempt < 3 { Err(Failure::temporary("no")) } else { Ok(()) };
    let consumer = queue.consumer().process(Default::default()).on(flaky);
    let stats = consumer.run_until_idle(Duration::from_secs(1)).await.unwrap();
    assert_eq!((stats.retries, stats.applied, stats.reviews), (2, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn the_pull_interface_reads_events_and_sends_invalid_ones_to_review() {
    let queue = onceq::connect("memory://").await.unwrap().queue("events").await.unwrap();
    let (invalid, valid) = (altered(json!({"id": ""})), altered(json!({"data": change(4)})));
    inject(&queue, [stranger(STRUCTURED, invalid.clone()), stranger(STRUCTURED, valid)]).await;
    let receiver = queue.receiver(Pull { max_in_flight: 1, ..Pull::default() }).await.unwrap();
    let delivery = receiver.receive().await.unwrap();
    assert_eq!(delivery.task::<Change>().unwrap().number, 4);
    delivery.ack().await.unwrap();
    receiver.close().await.unwrap();

    let records = queue.review().list(&Select::all()).await.unwrap();
    let [record] = &records[..] else { panic!("{records:?}") };
    assert_eq!((record.reason, &*record.message.body), (Reason::Undecodable, invalid.as_bytes()));
    assert!(record.error.contains("id must be"), "{}", record.error);
    assert_eq!(queue.bus().backend().count(queue.address()).await.unwrap().ready, 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_event_gives_its_data_intact_or_stops_with_its_bytes(
        data in r#"-?[1-9][0-9]{0,30}(\.[0-9]{1,30})?([eE][0-9]{1,4})?|\[ ?"[a-zé]{0,4}" ?\]"#,
        name in "time|datacontenttype|subject|[a-cA_é]{0,2}",
        value in "2024-0[0-2]-[0-3]1T10:00:00(\\.[0-9]{0,12})?(Z|[+-][0-2]4:[0-6]0|.{0,6})|a/json|.{0,4}",
    ) {
        let body = event(&format!(r#""data":{data},{}:{}"#, json!(name), json!(value)));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        match runtime.block_on(handle(stranger(STRUCTURED, body.clone()))) {
            Ok(message) => prop_assert_eq!(message.body, data),
            Err(record) => prop_assert_eq!(&record.message.body, &body),
        }
    }
}
