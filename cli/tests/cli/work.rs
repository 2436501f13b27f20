//! How `work` treats its commands.

use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, kill_process_group};
use serde_json::json;

use crate::support::{KAFKA, RABBIT, Rig, Running, each, wait_until};

/// Waits for the file `go`, but does not outlive a test that fails.
const WAIT_FOR_GO: &str = "for _ in $(seq 1800); do [ -e go ] && break; sleep 0.1; done";
const START_A_CHILD: &str = "sleep 300 & echo $! > child; wait";

fn wait_for_the_death_of_the_child(rig: &Rig) {
    let child = rig.read("child");
    assert!(child.trim().parse::<u32>().is_ok());
    wait_until("the command's child is dead", || {
        let state = Command::new("ps").args(["-o", "stat=", "-p", child.trim()]).output().unwrap().stdout;
        matches!(state.trim_ascii().first(), None | Some(b'Z'))
    });
}

fn write_program(rig: &Rig, name: &str, content: &str) {
    rig.write(name, content);
    set_permissions(rig.path(name), Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn the_envelope_is_in_the_environment_and_no_shell_reads_it() {
    let rig = Rig::on(RABBIT);
    let message = json!({
        "id": "$(touch pwned)", "kind": "k", "schema": "v2", "effectKey": "a b", "sequenceKey": "s",
        "sequence": 4, "payload": 1,
    });
    rig.feed("publish q", message.to_string()).ok();
    let names =
        "ONCEQ_ID ONCEQ_KIND ONCEQ_SCHEMA ONCEQ_EFFECT_KEY ONCEQ_SEQUENCE_KEY ONCEQ_SEQUENCE ONCEQ_ATTEMPT";
    let ran = rig.run(&format!("work q --until-idle 1s -- printenv {names}")).exits(0, "1 applied");
    assert_eq!(ran.stdout, "$(touch pwned)\nk\nv2\na b\ns\n4\n1\n");
}

#[test]
fn no_use_of_the_pipes_makes_it_hang() {
    let (rig, payload) = (Rig::on(RABBIT), "x".repeat(2 << 20));
    let large = |id| json!({"id": id, "kind": "k", "effectKey": id, "payload": payload});
    rig.feed("publish q", json!(["deaf", "reader", "talker", "daemon"].map(large)).to_string()).ok();
    let script = format!(
        "case $ONCEQ_ID in
            reader) cat > copy ;;
            talker) seq 100000 >&2; cat > /dev/null; echo last words >&2; exit 1 ;;
            daemon) exec 3<&0; ({WAIT_FOR_GO}; touch survived) <&3 & ;;
        esac"
    );
    let ran = Running::start(&mut rig.worker("--until-idle 1s", &script)).finish().exits(0, "3 applied");
    assert!(ran.stderr.contains("\n50000\n"));
    assert_eq!(rig.read("copy").len(), payload.len() + 2);
    let error = rig.records()[0]["lastError"].as_str().unwrap().to_owned();
    assert!(error.starts_with("exit status 1: ") && error.ends_with("100000 last words"), "{error}");
    rig.write("go", "");
    wait_until("what a finished command left behind goes on", || rig.path("survived").exists());
}

#[test]
fn a_command_that_cannot_start_fails_before_consuming() {
    let rig = Rig::on(RABBIT);
    rig.publish(&["a"]);
    rig.write("plain", "#!/bin/sh\n");
    write_program(&rig, "windows", "#!/bin/sh\r\n");
    write_program(&rig, "orphan", "#!/usr/bin/env no-such-interpreter\n");
    write_program(&rig, "headless", "true\n");
    for (program, cause) in [
        ("no-such-program", "no such program"),
        ("./plain", "not executable"),
        ("windows", "write ./"),
        ("./windows", "Windows line endings"),
        ("./orphan", "no-such-interpreter"),
        ("./headless", "#!/bin/sh"),
    ] {
        rig.run(&format!("work q --until-idle 1s -- {program}")).exits(1, cause);
    }
    assert_eq!(rig.work("", "true")["applied"], 1);
}

#[test]
fn a_command_that_vanishes_stops_the_worker_and_costs_no_attempt() {
    for rig in [Rig::on(RABBIT), Rig::on(RABBIT).with_sqlite()] {
        rig.publish(&["a", "b", "c"]);
        write_program(&rig, "once", "#!/bin/sh\nrm once\n");
        rig.run("work q --concurrency 1 --max-attempts 1 --until-idle 1s -- ./once").exits(1, "cannot start");
        rig.work("", "echo $ONCEQ_ID $ONCEQ_ATTEMPT >> done");
        assert_eq!(rig.sorted_lines("done"), ["b 1", "c 1"]);
    }
}

#[test]
fn a_signal_is_an_unknown_outcome_which_only_an_idempotent_command_repeats() {
    let (rig, script) = (Rig::on(RABBIT).with_sqlite(), "[ $ONCEQ_ATTEMPT = 2 ] || kill -9 $$");
    rig.publish(&["a"]);
    rig.work("", script);
    assert_eq!(each(&rig.records(), "reason"), json!(["outcome-unknown"]));
    assert_eq!(rig.run("ledger show q a --json").ok().json()[0]["state"], "unknown");
    rig.run("review discard q a --applied").ok();
    rig.publish(&["a", "b"]);
    let counts = rig.work("--idempotent --retry-delay 10ms", script);
    assert_eq!(counts, json!({"queue": "q", "applied": 1, "duplicates": 1, "retries": 1, "reviews": 0}));
}

#[test]
fn ctrl_c_and_sigterm_let_running_commands_finish() {
    for signal in [Signal::INT, Signal::TERM] {
        let rig = Rig::on(RABBIT);
        rig.publish(&["a", "b"]);
        let script = format!("touch started; {WAIT_FOR_GO}; echo $ONCEQ_ID >> done");
        let running = Running::start(rig.worker("--concurrency 1", &script).process_group(0));
        wait_until("the command runs", || rig.path("started").exists());
        // A terminal signals the whole group.
        kill_process_group(running.pid(), signal).unwrap();
        wait_until("it is stopping", || running.stderr().contains("stopping"));
        rig.write("go", "");
        running.wait().exits(0, "1 applied");
        rig.work("", &script);
        assert_eq!(rig.read("done"), "a\nb\n");
    }
}

#[test]
fn a_second_signal_kills_the_command_and_its_children() {
    let rig = Rig::on(RABBIT);
    rig.publish(&["a"]);
    let running = Running::start(&mut rig.worker("", START_A_CHILD));
    wait_until("the command runs", || !rig.read("child").is_empty());
    // Signals in quick succession count as one.
    wait_until("it gives up", || {
        running.signal(Signal::INT);
        running.stderr().contains("killed")
    });
    running.wait().exits(1, "killed");
    wait_for_the_death_of_the_child(&rig);
    assert_eq!(rig.work("", "true")["applied"], 1);
}

#[test]
fn the_deadline_kills_the_command_and_its_children() {
    let rig = Rig::on(RABBIT);
    rig.publish(&["a"]);
    rig.work("--deadline 3s", START_A_CHILD);
    wait_for_the_death_of_the_child(&rig);
    assert_eq!(each(&rig.records(), "reason"), json!(["deadline-exceeded"]));
}

#[test]
fn a_busy_worker_leaves_the_rest_to_another() {
    let rig = Rig::on(RABBIT);
    rig.publish(&["1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11"]);
    let options = "--concurrency 1 --until-idle 1s";
    let slow = Running::start(&mut rig.worker(options, &format!("touch started; {WAIT_FOR_GO}")));
    wait_until("the first worker is busy", || rig.path("started").exists());
    let quick = Running::start(&mut rig.worker(options, "echo $ONCEQ_ID >> done"));
    // The first holds four, and RabbitMQ may have sent it one more while its prefetch grew.
    wait_until("the second takes the rest", || rig.sorted_lines("done").len() >= 6);
    rig.write("go", "");
    slow.wait().ok();
    quick.wait().ok();
}

#[test]
fn a_busy_key_holds_up_no_other() {
    // A shard of RabbitMQ sends 128 messages ahead, whatever the worker would hold.
    others_pass_a_busy_key(&Rig::on(RABBIT).with_sqlite(), 100);
    others_pass_a_busy_key(&Rig::on(KAFKA).with_sqlite(), 300);
}

fn others_pass_a_busy_key(rig: &Rig, run: u32) {
    rig.run("topology create q --ordered").ok();
    rig.run("work q --store= -- true").exits(2, "needs a store");
    let key = |n| if n < run { "busy".to_owned() } else { format!("other-{n}") };
    let message =
        |n: u32| json!({"kind": "k", "effectKey": n.to_string(), "sequenceKey": key(n), "payload": n});
    rig.feed("publish q", json!((0..run + 40).map(message).collect::<Vec<_>>()).to_string()).ok();
    let script = format!("if [ $ONCEQ_SEQUENCE_KEY = busy ]; then {WAIT_FOR_GO}; else echo >> others; fi");
    let running = Running::start(&mut rig.worker("--concurrency 2", &script));
    wait_until("the other keys are done", || rig.read("others").len() == 40);
    rig.write("go", "");
    running.signal(Signal::TERM);
    running.wait().ok();
}
