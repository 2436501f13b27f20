//! The ready-made adapters, alone and together.

use std::sync::Arc;
use std::time::Duration;

use onceq::testing::Kit;
use onceq::{Message, Reason, Replay, Select, Task, adapt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::*;

const TOPIC: &str = "arn:aws:sns:us-east-1:000000000000:changes";

#[derive(Serialize, Deserialize)]
struct Closure {
    account: String,
}

impl Task for Closure {
    const KIND: &str = "account.closure";
    const SCHEMA: &str = "2";

    fn effect_key(&self) -> String {
        format!("{}:closure", self.account)
    }
}

fn plain(number: u64) -> Message {
    stranger("", json!(change(number)).to_string())
}

fn notification(id: &str, inner: Value, attributes: Value) -> Message {
    let wrapper = json!({
        "Type": "Notification", "MessageId": id, "TopicArn": TOPIC, "Subject": "A change",
        "Message": inner.to_string(), "Timestamp": "2024-05-01T12:00:00.120Z", "SignatureVersion": "1",
        "MessageAttributes": attributes,
    });
    stranger("", wrapper.to_string())
}

fn effect_keys(messages: &[Arc<Message>]) -> Vec<&str> {
    messages.iter().map(|message| &*message.effect_key).collect()
}

#[tokio::test]
async fn plain_json_gets_its_keys_and_its_order_from_the_task() {
    let kit = Kit::ordered("accounts").await.unwrap();
    let broken = stranger("", r#"{"account":"north"}"#).with_id("broken");
    inject(kit.queue(), [plain(2), broken.clone(), plain(1), plain(2), plain(3)]).await;
    let (handled, records) = consume(&kit, |consumer| consumer.adapt(adapt::json::<Change>)).await;
    assert_eq!(effect_keys(&handled), ["north:1", "north:2", "north:3"]);
    assert_eq!((&*handled[0].kind, &*handled[0].schema), (Change::KIND, Change::SCHEMA));
    let [record] = &records[..] else { panic!("{records:?}") };
    assert_eq!((record.reason, &*record.message), (Reason::Undecodable, &broken));
    assert!(record.error.contains("no account.change: missing field `number`"), "{}", record.error);
}

#[tokio::test]
async fn plain_json_respects_what_the_producer_did_say() {
    let saying = |name, value| {
        let mut message = plain(1);
        message.set_attribute(name, value);
        message
    };
    let kit = Kit::new("accounts").await.unwrap();
    inject(kit.queue(), [saying("effectkey", "theirs"), saying("type", "other"), saying("schema", "9")])
        .await;
    let (handled, records) = consume(&kit, |consumer| consumer.adapt(adapt::json::<Change>)).await;
    assert_eq!(effect_keys(&handled), ["theirs"]);
    let reasons: Vec<_> = records.iter().map(|record| record.reason).collect();
    assert_eq!(reasons, [Reason::MissingKey, Reason::UnknownKind]);
}

#[tokio::test]
async fn springs_type_id_chooses_the_task() {
    let kit = Kit::new("accounts").await.unwrap();
    let classes = ["com.bank.Change", "com.bank.Closure", "com.bank.Other"];
    inject(kit.queue(), classes.map(|class| plain(1).with_header("__TypeId__", class))).await;
    let (handled, records) = consume(&kit, |consumer| {
        consumer.adapt(adapt::spring::<Change>(classes[0])).adapt(adapt::spring::<Closure>(classes[1]))
    })
    .await;
    assert_eq!(effect_keys(&handled), ["north:1", "north:closure"]);
    let [record] = &records[..] else { panic!("{records:?}") };
    assert_eq!((record.reason, &*record.message.headers["__TypeId__"]), (Reason::UnknownKind, classes[2]));
}

#[tokio::test]
async fn an_sns_wrapper_comes_off_whatever_is_inside() {
    let string = |value| json!({"Type": "String", "Value": value});
    let event = json!({"specversion": "1.0", "id": "e", "source": "/", "type": "t", "effectkey": "inner"});
    let messages = [
        notification("n1", json!(change(1)), json!({"tenant": string("a")})),
        notification("n2", json!(7), json!({"ce_type": string("t"), "CE-effectkey": string("attribute")})),
        notification("n3", event, json!({})),
        plain(2),
    ];
    let kit = Kit::new("accounts").await.unwrap();
    inject(kit.queue(), messages).await;
    let (handled, records) = consume(&kit, |it| it.adapt(adapt::sns).adapt(adapt::json::<Change>)).await;
    assert_eq!(effect_keys(&handled), ["north:1", "attribute", "inner", "north:2"], "{records:?}");

    let mut expected = change(1).to_message().unwrap().with_id("n1");
    (expected.source, expected.time) = (TOPIC.into(), "2024-05-01T12:00:00.12Z".parse().ok());
    assert_eq!(*handled[0], expected.with_header("Subject", "A change").with_header("tenant", "a"));
}

#[tokio::test]
async fn a_late_adapters_failure_undoes_the_earlier_ones() {
    let (kit, sent) = (Kit::new("accounts").await.unwrap(), notification("n", json!([]), json!({})));
    inject(kit.queue(), [sent.clone()]).await;
    let (_, records) = consume(&kit, |it| it.adapt(adapt::sns).adapt(adapt::json::<Change>)).await;
    assert_eq!((records[0].reason, &records[0].message.body), (Reason::Undecodable, &sent.body));
}

#[tokio::test]
async fn source_and_id_tell_events_apart_also_on_replay() {
    let event = |(source, id)| {
        stranger("", json!({"specversion": "1.0", "id": id, "source": source, "type": "t"}).to_string())
    };
    let kit = Kit::new("events").await.unwrap();
    inject(kit.queue(), [("/a", "b c"), ("/a b", "c")].map(event)).await;
    assert_eq!(consume(&kit, |consumer| consumer).await.1.len(), 2);

    kit.review().replay(&Select::all(), &Replay::default()).await.unwrap();
    inject(kit.queue(), [("/a", "b c"), ("/a", "d"), ("/a", "d")].map(event)).await;
    let (handled, records) = consume(&kit, |consumer| consumer.adapt(adapt::source_and_id)).await;
    let mut keys = effect_keys(&handled);
    keys.sort_unstable();
    assert_eq!((keys, records.len()), (vec!["/a b c", "/a d", "/a%20b c"], 0));
}

#[tokio::test]
async fn records_from_before_the_adapter_replay_in_the_tasks_order() {
    let schema = Schema::new().await;
    for url in ["memory://", "sqlite::memory:", &schema.url] {
        let (store, seen) = (onceq::connect_store(url).await.unwrap(), Seen::default());
        let queue = onceq::connect("memory://").await.unwrap().ordered_queue("accounts").await.unwrap();
        let run = async |consumer| {
            let run = seen.by(consumer).concurrency(1).run_until_idle(Duration::from_millis(100));
            tokio::time::timeout(PATIENCE, run).await.expect(url).unwrap()
        };
        inject(&queue, [plain(3), plain(2), plain(1)]).await;
        assert_eq!(run(queue.consumer().store(store.clone())).await.reviews, 3);
        queue.review().store(store.clone()).replay(&Select::all(), &Replay::default()).await.unwrap();
        run(queue.consumer().store(store).adapt(adapt::json::<Change>)).await;
        assert_eq!(effect_keys(&seen.take()), ["north:1", "north:2", "north:3"], "{url}");
    }
    schema.remove().await;
}
