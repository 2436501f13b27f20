//! The main flows, from publishing to review and back, on each broker.

use serde_json::json;

use crate::support::{Rig, each, line};

macro_rules! on_each {
    ($($module:ident: $broker:ident),*) => {$(
        mod $module {
            use crate::support::{Rig, $broker};

            #[test]
            fn without_a_store() {
                super::without_a_store(&Rig::on($broker).with_sqlite());
            }

            #[test]
            fn with_a_store() {
                super::with_a_store(&Rig::on($broker).with_postgres());
            }

            #[test]
            fn in_order() {
                super::in_order(&Rig::on($broker).with_postgres());
            }
        }
    )*};
}

on_each!(rabbit: RABBIT, kafka: KAFKA, sqs: SQS);

/// Each id says how its command ends.
const BY_ID: &str = r#"case $ONCEQ_ID-$ONCEQ_ATTEMPT in
    flaky-1 | down-*) exit 75 ;;
    bad-*) echo no such invoice >&2; exit 3 ;;
    *) echo "$(cat) $ONCEQ_ATTEMPT" >> done ;;
esac"#;
const RECORD: &str = r#"echo "$(cat) $ONCEQ_ATTEMPT" >> replayed"#;

/// The rig's store comes in only at the end, to collect.
fn without_a_store(rig: &Rig) {
    rig.publish(&["good", "flaky", "down", "bad"]);
    let counts = rig.work("--store= --max-attempts 2 --retry-delay 100ms --owner billing", BY_ID);
    assert_eq!(counts, json!({"queue": "q", "applied": 2, "duplicates": 0, "retries": 2, "reviews": 2}));
    assert_eq!(rig.sorted_lines("done"), [r#""flaky" 2"#, r#""good" 1"#]);

    let listed = rig.run("review list q --store= --json --reason failed").ok().json();
    assert_eq!(each(listed.as_array().unwrap(), "lastError"), json!(["exit status 3: no such invoice"]));
    assert_eq!(listed[0]["owner"], "billing");
    rig.run("review replay q --store= --reason attempts-exhausted").ok();
    rig.work("--store=", RECORD);
    assert_eq!(rig.read("replayed"), "\"down\" 1\n");

    assert_eq!(rig.run("review list q --json").exits(0, "also holds 1 record").json(), json!([]));
    assert_eq!(rig.run("review collect q --json").ok().json()["collected"], 1);
    assert_eq!(each(&rig.records(), "id"), json!(["bad"]));
    assert_eq!(rig.run("review list q --store= --json").ok().json(), json!([]));
}

fn with_a_store(rig: &Rig) {
    rig.publish(&["good", "flaky", "down", "bad"]);
    rig.feed("publish q", line("good").replace(r#""id":"good""#, r#""id":"copy""#)).ok();
    let counts = rig.work("--max-attempts 3 --retry-delay 100ms", BY_ID);
    assert_eq!(counts, json!({"queue": "q", "applied": 2, "duplicates": 1, "retries": 3, "reviews": 2}));
    assert_eq!(rig.sorted_lines("done"), [r#""flaky" 2"#, r#""good" 1"#]);
    let records = rig.records();
    assert_eq!(each(&records, "effectKey"), json!(["bad", "down"]));
    assert_eq!(each(&records, "reason"), json!(["failed", "attempts-exhausted"]));
    assert_eq!(each(&records, "attempts"), json!([1, 3]));

    rig.write("fixed.json", "\u{feff}{\"total\": 1.10}\r\n");
    rig.run("review replay q bad --payload fixed.json").ok();
    rig.run("review discard q --all").ok();
    rig.work("", RECORD);
    assert_eq!(rig.read("replayed"), "{\"total\": 1.10} 1\n");
    assert!(rig.records().is_empty());
    let ledger = rig.run("ledger show q flaky bad --json").ok().json();
    assert_eq!(each(ledger.as_array().unwrap(), "state"), json!(["applied", "applied"]));
}

fn in_order(rig: &Rig) {
    let created = rig.run("topology create q --ordered --json").ok().json();
    assert!(created["queue"].as_str().unwrap().contains("ordered"));
    let change = |n: u32| {
        let (key, id) = (["a", "b", "c"][n as usize % 3], n.to_string());
        json!({"id": id, "kind": "k", "effectKey": id, "sequenceKey": key, "payload": n})
    };
    rig.feed("publish q", json!((0..30).map(change).collect::<Vec<_>>()).to_string()).ok();
    let applied = |key| rig.read(key).lines().map(|n| n.parse().unwrap()).collect::<Vec<u32>>();
    let all_of = |first| (first..30).step_by(3).collect::<Vec<_>>();
    let apply = r#"echo "$(cat)" >> "$ONCEQ_SEQUENCE_KEY""#;

    rig.work(
        "--retry-delay 300ms",
        &format!("case $ONCEQ_ID-$ONCEQ_ATTEMPT in 3-1) exit 75;; 7-1) exit 1;; esac; {apply}"),
    );
    assert_eq!([applied("a"), applied("b"), applied("c")], [all_of(0), vec![1, 4], all_of(2)]);
    rig.run("review replay q 7").ok();
    rig.work("--ordered", apply);
    assert_eq!(applied("b"), all_of(1));
}
