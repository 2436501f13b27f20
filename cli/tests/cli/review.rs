//! Reading and deciding records, and the ledger.

use std::net::TcpListener;

use onceq::Message;
use serde_json::json;

use crate::support::{RABBIT, Rig, each};

fn with_records(rig: Rig, ids: &[&str]) -> Rig {
    rig.publish(ids);
    rig.work("--concurrency 1", "exit 1");
    rig
}

#[test]
fn a_mistyped_queue_is_an_error_and_is_not_created() {
    for rig in [Rig::on(RABBIT), Rig::on(RABBIT).with_sqlite()] {
        for words in ["review list q --json", "review show q a", "review replay q --all", "review list q"] {
            assert_eq!(rig.run(words).exits(1, "does not exist").stdout, "");
        }
    }
    let rig = Rig::on(RABBIT).with_sqlite();
    for words in
        ["review collect q", "review discard q --all", "ledger show q a", "ledger prune q --older-than 1d"]
    {
        rig.run(words).exits(1, "does not exist");
    }
}

#[test]
fn payloads_come_back_exactly_and_no_text_steers_the_terminal() {
    const NASTY: &str = "a\x1b[2J\u{9b}\u{202e}\r\nb";
    let rig = Rig::on(RABBIT);
    rig.with_bus(async |bus| {
        let messages = [
            Message::json("k", "", "1", "{\"n\":\r\n1.10, \"s\": \"\u{9b}\"}").with_id("1"),
            Message::bytes(NASTY, "", NASTY, NASTY).with_id(format!("2{NASTY}")).with_header("h", NASTY),
            Message::bytes("k", "", "3", &b"\xff\x00"[..]).with_id("3"),
        ];
        assert!(bus.queue("q").await.unwrap().publish_all(messages).await.iter().all(Result::is_ok));
    });
    let worked = rig.run("work q --until-idle 1s -- false").ok();
    let records = rig.records();
    assert_eq!(records[0]["payload"]["s"], "\u{9b}");
    assert_eq!((&records[1]["payloadText"], &records[1]["headers"]), (&json!(NASTY), &json!({"h": NASTY})));
    assert_eq!((&records[2]["payloadBase64"], records[2].get("payload")), (&json!("/wA="), None));

    let printed = ["list q", "list q --json", "show q --all", "show q --all --json"];
    let printed = printed.map(|words| rig.run(&format!("review {words}")).ok().stdout);
    assert_eq!(printed[0].lines().count(), 4);
    assert!(printed[1..].iter().all(|text| text.contains("1.10")));
    for text in printed.iter().chain([&worked.stderr]) {
        assert!(text.contains("[2J") && !text.contains(['\x1b', '\u{9b}', '\u{202e}', '\r']), "{text:?}");
    }
}

#[test]
fn a_list_is_filtered_and_paged() {
    for rig in [Rig::on(RABBIT), Rig::on(RABBIT).with_sqlite()] {
        let rig = with_records(rig, &["a", "b", "c"]);
        let list = |options: &str| rig.run(&format!("review list q --json {options}")).ok();
        let ids = |options: &str| each(list(options).json().as_array().unwrap(), "id");
        assert_eq!(ids("--kind k --reason failed"), json!(["a", "b", "c"]));
        assert_eq!(
            [ids("--kind other"), ids("--reason panicked"), ids("b")],
            [json!([]), json!([]), json!(["b"])]
        );
        assert_eq!(ids("--limit 2"), json!(["a", "b"]));
        let cursor = list("--limit 2").stderr.split_whitespace().last().unwrap().to_owned();
        assert_eq!(ids(&format!("--limit 2 --after {cursor}")), json!(["c"]));

        rig.run("review list q typo").exits(1, "\"typo\"");
        let replayed = rig.run("review replay q a typo --json").exits(1, "\"typo\"").json();
        assert_eq!(replayed, json!({"replayed": 1, "refused": [], "notFound": ["typo"]}));
        rig.write("broken.json", "{");
        rig.run("review replay q b --payload broken.json").exits(1, "not JSON");
        assert_eq!(ids(""), json!(["b", "c"]));
    }
}

#[test]
fn collecting_takes_only_what_is_selected() {
    let rig = with_records(Rig::on(RABBIT), &["a", "b", "c"]).with_sqlite();
    rig.run("review collect q b").ok();
    assert_eq!(each(&rig.records(), "id"), json!(["b"]));
    rig.run("review list q").exits(0, "also holds 2 records");
}

#[test]
fn with_a_store_review_works_while_the_broker_is_down() {
    let rig = with_records(Rig::on(RABBIT).with_sqlite(), &["a", "b"]);
    // It never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let broker = format!("--broker amqp://{}?namespace={}", silent.local_addr().unwrap(), rig.namespace);
    rig.run(&format!("review discard q a --note paid {broker}")).exits(0, "cannot look for records");
    let listed = rig.run(&format!("review list q --json {broker}")).ok().json();
    assert_eq!(each(listed.as_array().unwrap(), "id"), json!(["b"]));
}

#[test]
fn decisions_are_shown_with_the_record_and_after_it() {
    let rig = with_records(Rig::on(RABBIT).with_sqlite(), &["a"]);
    rig.feed("review replay q a --payload - --note mended", "[1.0]").ok();
    rig.work("", "exit 1");
    let shown = &rig.run("review show q a --json").ok().json()[0];
    assert_eq!(shown["payload"], json!([1.0]));
    assert_eq!(shown["decisions"][0]["replaced"], json!({"payload": "a"}));
    rig.run("review discard q a --note hopeless").ok();
    let past = rig.run("review show q a").exits(1, "no record").stdout;
    assert!(past.contains("mended") && past.contains("hopeless"), "{past}");
}

#[test]
fn a_gap_is_passed_only_on_request() {
    let rig = Rig::on(RABBIT).with_sqlite();
    rig.run("topology create q --ordered").ok();
    let second =
        json!({"id": "2", "kind": "k", "effectKey": "2", "sequenceKey": "s", "sequence": 2, "payload": 2});
    rig.feed("publish q", second.to_string()).ok();
    assert_eq!(rig.work("--gap-wait 100ms", "true")["reviews"], 1);
    rig.run("review list q --store=").exits(2, "needs a store");
    rig.run("review discard q 2").exits(1, "number 1 of its key has not come");
    rig.run("review replay q --reason sequence-gap --skip-gap").ok();
    assert_eq!(rig.work("", "true")["applied"], 1);
}

#[test]
fn pruning_forgets_only_old_effects() {
    let rig = Rig::on(RABBIT).with_postgres();
    rig.publish(&["a", "b"]);
    rig.work("", "true");
    assert_eq!(rig.run("ledger prune q --older-than 1h --json").ok().json()["ledger"], 0);
    let shown = rig.run("ledger show q a c --json").exits(1, "no row for \"c\"").json();
    assert_eq!(each(shown.as_array().unwrap(), "state"), json!(["applied", "absent"]));
    assert_eq!(rig.run("ledger prune --older-than 0s --broker= --json").ok().json()["ledger"], 2);
    rig.run("ledger show q a").exits(1, "no row");
}
