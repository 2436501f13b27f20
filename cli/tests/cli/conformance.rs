//! `onceq conformance`: its servers, exit status and reports, and the whole suite on each broker.

use std::net::TcpListener;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{KAFKA, POSTGRES, RABBIT, Ran, Rig, Running, SQS, setting, wait_until};

/// An instance of `scripts/brokers` that no test starts.
const IDLE_INSTANCE: &str = "8";

/// One quick scenario.
const ONE: &str = "--only basics/round-trip";

/// Two whole runs at once would starve each other.
static WHOLE_RUN: Mutex<()> = Mutex::new(());

/// The command with the test servers, and with no Docker.
fn served(rig: &Rig, words: &str) -> Command {
    let mut command = rig.command(&format!("conformance {words}"));
    command.env("DOCKER_HOST", format!("unix://{}", rig.path("no-docker").display()));
    command
}

/// The command in a shell that never ran `scripts/brokers env`.
fn unexported(rig: &Rig, words: &str) -> Command {
    let mut command = served(rig, words);
    for variable in [RABBIT, KAFKA, SQS, POSTGRES, "ONCEQ_BROKERS"] {
        command.env_remove(variable);
    }
    command
}

fn serverless(rig: &Rig, words: &str) -> Command {
    let mut command = unexported(rig, words);
    command.env("ONCEQ_INSTANCE", IDLE_INSTANCE);
    command
}

/// It sets no bound, because each scenario has its own.
fn run(mut command: Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn list<'a>(report: &'a Value, field: &str) -> &'a [Value] {
    report[field].as_array().unwrap()
}

/// Only the slow faults may be left out.
#[track_caller]
fn assert_whole(report: &Value, broker: &str) {
    let cells: Vec<_> = list(report, "results").iter().filter(|cell| cell["broker"] == broker).collect();
    let amiss = cells.iter().filter(|cell| match cell["verdict"].as_str().unwrap() {
        "native" | "emulated" | "unsupported" => false,
        "not-run" => !cell["how"].as_str().unwrap().contains("only --full runs it"),
        _ => true,
    });
    let amiss: Vec<_> = amiss.map(|cell| format!("{cell:#}")).collect();
    assert!(amiss.is_empty(), "{}", amiss.join("\n"));
    assert_eq!(cells.len(), list(report, "scenarios").len());
    assert!(cells.len() >= 60, "only {} scenarios", cells.len());
}

#[test]
fn the_default_run_needs_no_server_and_never_touches_production() {
    let _alone = WHOLE_RUN.lock().unwrap_or_else(PoisonError::into_inner);
    let (rig, production) = (Rig::bare(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = production.local_addr().unwrap();
    let mut command = serverless(&rig, "--out reports");
    command
        .env("ONCEQ_BROKER", format!("amqp://{address}"))
        .env("ONCEQ_STORE", format!("postgres://{address}"));
    let ran = run(command).exits(0, "memory basics/");

    production.set_nonblocking(true).unwrap();
    assert!(production.accept().is_err(), "it connected to ONCEQ_BROKER or ONCEQ_STORE");
    assert!(ran.stdout.lines().all(|line| line.chars().count() <= 100), "{}", ran.stdout);
    let words = ran.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for server in ["rabbit", "kafka", "sqs", "postgres"] {
        assert!(words.contains(&format!("scripts/brokers up {server}")), "{}", ran.stdout);
    }
    let report = serde_json::from_str(&rig.read("reports/report.json")).unwrap();
    assert_whole(&report, "memory");
    let mut others = list(&report, "results").iter().filter(|cell| cell["broker"] != "memory");
    assert_eq!(others.clone().count(), 4 * list(&report, "scenarios").len());
    assert!(others.all(|cell| cell["verdict"] == "not-run"));
}

#[test]
fn mistakes_are_wrong_use() {
    let rig = Rig::bare();
    for (words, said) in [
        ("--needs order,speed", "the needs are no-loss, once, order"),
        ("--needs size=big", "size=2MiB"),
        ("--only no-such-scenario", "they begin with basics/"),
        ("--broker rabbitmq", "name memory, rabbit, rabbit-classic, kafka, sqs"),
        ("--broker memory://?colour=red", "unknown option `colour`"),
        ("--store sqlite://store.db", "takes a postgres:// URL"),
    ] {
        assert_eq!(run(serverless(&rig, words)).exits(2, said).stdout, "");
    }
}

#[test]
fn the_reports_are_written_and_the_json_is_also_printed() {
    let rig = Rig::bare();
    let report = run(serverless(&rig, &format!("--broker memory {ONE} --out a/b --json"))).ok().json();
    assert_eq!(serde_json::from_str::<Value>(&rig.read("a/b/report.json")).unwrap(), report);
    let cell = &report["results"][0];
    assert_eq!((&cell["broker"], &cell["verdict"]), (&"memory".into(), &"native".into()));
    assert!(
        cell["how"].is_string() && ["lost", "duplicated", "reordered"].iter().all(|count| cell[count] == 0)
    );
    for form in ["a/b/report.md", "a/b/report.html"] {
        assert!(rig.read(form).contains(cell["scenario"].as_str().unwrap()), "{form}");
    }
    run(serverless(&rig, "--out a/b/report.md")).exits(1, "cannot create the folder");
}

#[test]
fn the_exit_status_says_whether_a_broker_fits() {
    let rig = Rig::bare();
    let needing = |needs| run(serverless(&rig, &format!("--only broker/size --needs {needs}")));
    let fits = needing("size=1KiB").ok().stdout;
    assert!(fits.contains("memory fits") && fits.contains("kafka was not run"), "{fits}");
    needing("size=1TiB").exits(1, "no examined broker fits");
    assert!(needing("size=1KiB,order").exits(1, "fits").stdout.contains("order: NO (not run)"));
}

#[test]
fn a_broker_that_was_asked_for_must_be_had() {
    let rig = Rig::bare();
    let ran = run(serverless(&rig, &format!("--broker memory --broker kafka {ONE}")));
    assert!(ran.exits(1, "scripts/brokers up kafka").stdout.contains("1 passed"));
}

#[test]
fn running_servers_join_in_without_the_environment() {
    let rig = Rig::bare();
    let report = run(unexported(&rig, &format!("{ONE} --json"))).ok().json();
    let servers = ["onceq ", "RabbitMQ 4.", "RabbitMQ 4.", "Kafka 4.", "ElasticMQ 1."];
    for (broker, server) in list(&report, "brokers").iter().zip(servers) {
        assert!(broker["server"].as_str().unwrap().starts_with(server), "{broker}");
        assert_eq!(broker["launcher"], if broker["name"] == "memory" { "in-process" } else { "script" });
        assert_eq!(broker["emulator"], broker["name"] == "sqs");
    }
    assert_eq!(report["postgres"], "from scripts/brokers");
}

#[test]
fn a_url_is_the_users_own_and_its_password_is_never_shown() {
    let (rig, right) = (Rig::bare(), setting(RABBIT));
    let wrong = right.replace(":guest@", ":hunter2@");
    let ran = run(serverless(&rig, &format!("--broker {right} --broker {wrong} {ONE} --out .")));
    let ran = ran.exits(1, "rabbit-2 was not run");
    let reports = ["json", "md", "html"].map(|form| rig.read(&format!("report.{form}")));
    let shown = format!("{ran:?}{reports:?}");
    assert!(!shown.contains("hunter2") && !shown.contains(":guest@"), "{shown}");
    assert_eq!(serde_json::from_str::<Value>(&reports[0]).unwrap()["brokers"][0]["launcher"], "url");
}

#[test]
fn ctrl_c_reports_what_was_found_so_far_and_fails() {
    let rig = Rig::bare();
    let running = Running::start(&mut serverless(&rig, "--broker memory --json"));
    wait_until("a cell is decided", || running.stderr().contains("memory "));
    running.signal(Signal::INT);
    let report = running.finish().exits(1, "interrupted").json();
    assert!(list(&report, "results").iter().any(|cell| cell["how"] == "the run was cancelled"), "{report:#}");
}

fn passes_the_suite(broker: &str, variable: &str) {
    let _alone = WHOLE_RUN.lock().unwrap_or_else(PoisonError::into_inner);
    let rig = Rig::bare();
    let mut command = served(&rig, &format!("--broker {broker} --json"));
    command.env(variable, setting(variable)).env(POSTGRES, setting(POSTGRES));
    let ran = run(command);
    let report = ran.json();
    assert_whole(&report, broker);
    assert!(list(&report, "results").iter().any(|cell| list(cell, "stores").contains(&"postgres".into())));
    ran.ok();
}

#[test]
fn rabbit_passes_the_suite() {
    passes_the_suite("rabbit", RABBIT);
}

#[test]
fn rabbit_classic_passes_the_suite() {
    passes_the_suite("rabbit-classic", RABBIT);
}

#[test]
fn kafka_passes_the_suite() {
    passes_the_suite("kafka", KAFKA);
}

#[test]
fn sqs_passes_the_suite() {
    passes_the_suite("sqs", SQS);
}
