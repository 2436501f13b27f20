//! The files that people bring to `publish`, and what it says when it stops.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use onceq::{Bytes, Message, Received, Timestamp};
use rustix::process::Signal;
use serde_json::json;
use tokio::sync::Mutex;

use crate::support::{RABBIT, Rig, Running, line, wait_until};

/// Takes everything out of `q`, in order.
fn drain(rig: &Rig) -> Vec<Arc<Message>> {
    rig.with_bus(async |bus| {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let keep = seen.clone();
        let consumer = bus.queue("q").await.unwrap().consumer().concurrency(1);
        let consumer = consumer.on(async move |received: Received<Bytes>| {
            keep.lock().await.push(received.message);
            Ok(())
        });
        consumer.run_until_idle(Duration::from_secs(1)).await.unwrap();
        seen.lock().await.clone()
    })
}

fn ready(rig: &Rig) -> u64 {
    rig.with_bus(async |bus| {
        bus.backend().count(bus.queue("q").await.unwrap().address()).await.unwrap().ready
    })
}

#[test]
fn every_form_of_a_file_gives_the_same_messages() {
    const PAYLOAD: &str =
        r#"{"n": 1.10, "big": 123456789012345678901234567890, "e": 1E400, "s": "}\"ü\u00fc"}"#;
    let one = format!(r#"{{"kind": "k", "effectKey": "é", "payload": {PAYLOAD}}}"#);
    let pretty =
        format!("{{\r\n  \"kind\": \"k\",\r\n  \"effectKey\": \"é\",\r\n  \"payload\": {PAYLOAD}\r\n}}");
    let lines = format!("\u{feff}\r\n{one}\r\n\r\n{one}\r\n");
    let forms: [(Vec<u8>, u64); 9] = [
        (format!("{one}\n{one}").into(), 2),
        (lines.clone().into(), 2),
        (lines.repeat(2).into(), 4),
        (lines.encode_utf16().flat_map(u16::to_le_bytes).collect(), 2),
        (pretty.clone().into(), 1),
        (format!("[{one},{one}]").into(), 2),
        (format!("\u{feff}[\n{pretty},\n{pretty}\n]\n").into(), 2),
        ("[ ]".into(), 0),
        (Vec::new(), 0),
    ];
    let rig = Rig::on(RABBIT);
    for (form, count) in &forms {
        rig.write("input", form);
        assert_eq!(rig.run("publish q input --json").ok().json()["published"], *count);
        assert_eq!(rig.feed("publish q - --json", form).ok().json()["published"], *count);
    }
    let messages = drain(&rig);
    assert_eq!(messages.len(), 30);
    assert!(messages.iter().all(|message| message.body == PAYLOAD && message.effect_key == "é"));
}

#[test]
fn every_field_reaches_the_envelope() {
    let (rig, trace) = (Rig::on(RABBIT), "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    let full = json!({
        "id": "i", "kind": "k", "effectKey": "e", "sequenceKey": "s", "sequence": 7, "schema": "outer",
        "headers": {"tenant": "t"}, "correlationId": "c", "batchId": "b", "traceparent": trace,
        "payload": {"schema": "inner"},
    });
    let with = |payload| json!({"id": null, "kind": "k", "effectKey": "e", "payload": payload});
    let input = json!([
        full,
        with(json!({"schema": "inner"})),
        with(json!({"schema": 2})),
        with(json!(["x"])),
        with(json!(null))
    ]);
    rig.feed("publish q", input.to_string()).ok();
    let messages = drain(&rig);
    assert_eq!(messages.iter().map(|m| &*m.schema).collect::<Vec<_>>(), ["outer", "inner", "2", "", ""]);
    let Message { id, sequence_key, sequence, headers, correlation_id, batch_id, traceparent, .. } =
        &*messages[0];
    assert_eq!(
        json!([id, sequence_key, sequence, headers, correlation_id, batch_id, traceparent]),
        json!(["i", "s", 7, {"tenant": "t"}, "c", "b", trace])
    );
}

#[test]
fn a_mistake_in_a_file_names_its_place_and_nothing_is_sent() {
    let rig = Rig::on(RABBIT);
    let good = line("good");
    let with = |more: &str| format!(r#"{good}{{"kind": "k", "payload": 1{more}}}"#);
    let keyed = |more: &str| with(&format!(r#", "effectKey": "e", {more}"#));
    for (input, place, cause) in [
        (with(""), "line 2", "missing field `effectKey`"),
        (with(r#", "effect_key": "e""#), "line 2", "unknown field `effect_key`"),
        (with(r#", "effectKey": """#), "line 2", "no effect key"),
        (with(r#", "effectKey": 417"#), "line 2, column 44", "field `effectKey`"),
        (keyed(r#""kind": "again""#), "line 2", "duplicate field `kind`"),
        (keyed(r#""headers": {"a": "1", "a": "2"}"#), "line 2", "duplicate header `a`"),
        (keyed(r#""headers": {"a": 1}"#), "line 2", "field `headers.a`"),
        (keyed("\n\n\"sequence\": -1"), "line 4", "field `sequence`"),
        (keyed(r#""sequence": 1"#), "line 2", "no sequence key"),
        (keyed(r#""\u001b[2J": 1"#), "line 2", r"`\u{1b}[2J`"),
        (keyed(&format!(r#""headers": {{"a": "{}"}}"#, "x".repeat(20 << 20))), "line 2", "bytes"),
        (format!("{good}{{\"kind\": \"k\"\n{good}"), "line 3", "begins on line 2"),
        (format!("{good}{{\"kind\": \"k"), "line 2", "EOF"),
        (format!("{good}hello"), "line 2, column 1", "expected a message"),
        (format!("[{good}{good}]"), "line 2, column 1", "expected `,` or `]`"),
        (format!("[{good},]"), "line 2, column 2", "trailing comma"),
        (format!("[{good}"), "line 2", "ends inside the array"),
    ] {
        rig.write("input", input);
        let ran = rig.run("publish q input").exits(1, cause);
        assert!(ran.stderr.contains(&format!("nothing was sent: input: {place}")), "{ran:#?}");
    }
    rig.write("input", [good.as_bytes(), b"{\"kind\": \"caf\xe9\"}"].concat());
    let redirected = rig.command("publish q").stdin(File::open(rig.path("input")).unwrap()).output().unwrap();
    assert!(String::from_utf8_lossy(&redirected.stderr).contains("stdin: line 2: the text is not UTF-8"));
    rig.run("publish q absent").exits(1, "cannot open absent");
    rig.run("review list q").exits(1, "does not exist");
}

#[test]
fn a_mistake_in_a_pipe_says_what_was_sent() {
    let rig = Rig::on(RABBIT);
    let mut running = Running::start(&mut rig.command("publish q --json"));
    running.send(format!("{}\n{}{{\"kind\": \"k\"\n{}", line("a"), line("b"), line("c")));
    let ran = running.wait().exits(1, "sent: lines 1-3 (messages 1-2)\nmay have arrived: nothing\n");
    assert_eq!(ran.json()["notSentAfter"], json!({"line": 3, "message": 2}));
    assert_eq!(ready(&rig), 2);
}

#[test]
fn a_slow_pipe_is_sent_as_it_comes_and_a_failure_stops_it() {
    let rig = Rig::on(RABBIT);
    rig.run("topology create q").ok();
    let mut running = Running::start(&mut rig.command("publish q --json"));
    running.send(line("a"));
    wait_until("the first line arrives", || ready(&rig) == 1);
    rig.with_bus(async |bus| bus.backend().delete(bus.queue("q").await.unwrap().address()).await.unwrap());
    running.send(line("b"));
    let report = running.wait().exits(1, "not sent: line 2 (message 2), and everything after").json();
    assert_eq!(
        report["notSent"],
        json!([{"firstLine": 2, "lastLine": 2, "firstMessage": 2, "lastMessage": 2}])
    );
    assert_eq!(report["published"], 1);
}

#[test]
fn an_interrupted_publish_says_exactly_what_arrived() {
    let rig = Rig::on(RABBIT);
    rig.run("topology create q").ok();
    let mut running = Running::start(&mut rig.command("publish q --json"));
    // The write returns when nearly all is read, and so while much of it is still unconfirmed.
    running.send((1..=10_000).map(|n| line(&n.to_string())).collect::<String>());
    running.signal(Signal::INT);
    let report = running.wait().exits(1, "interrupted").json();
    assert_eq!(report["mayHaveArrived"], json!([]));
    assert_eq!(report["published"], report["notSentAfter"]["line"]);
    let mut arrived: Vec<u64> = drain(&rig).iter().map(|message| message.id.parse().unwrap()).collect();
    arrived.sort();
    assert!(!arrived.is_empty() && arrived.into_iter().eq(1..=report["published"].as_u64().unwrap()));
}

#[test]
fn a_delayed_message_is_not_started_early() {
    let (rig, due) = (Rig::on(RABBIT).with_sqlite(), Timestamp::now() + Duration::from_secs(4));
    rig.feed("publish q --delay 4s", line("a")).ok();
    rig.feed(&format!("publish q --at {due}"), line("b")).ok();
    rig.work("", "date +%s >> started");
    let started = rig.sorted_lines("started");
    assert!(started.len() == 2 && started[0].parse::<i64>().unwrap() >= due.as_second(), "{started:?}");
}
