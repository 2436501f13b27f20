//! What holds for every command: options, exit statuses, help and secrets.

use crate::support::{RABBIT, Rig, Running, setting};

#[test]
fn global_options_go_before_or_after_the_command_and_beat_the_environment() {
    let rig = Rig::on(RABBIT);
    let bare = Rig::bare();
    let before = bare.run(&format!("--broker {} --json topology create q", rig.broker)).ok().json();
    assert_eq!(before["queue"], format!("{}.q", rig.namespace));
    assert_eq!(bare.run(&format!("topology create q --broker {} --json", rig.broker)).ok().json(), before);
    assert_eq!(rig.run("topology --json create q").ok().json(), before);
    let elsewhere = rig.run("topology create q --json --broker memory://?namespace=other").ok().json();
    assert_eq!(elsewhere["queue"], "other.q");
}

#[test]
fn an_unordered_queue_cannot_become_ordered() {
    let rig = Rig::on(RABBIT).using(&["in-order"]);
    assert_eq!(rig.run("topology create in-order --ordered --json").ok().json()["ordered"], true);
    rig.run("topology create q").ok();
    rig.run("topology create q --ordered").exits(1, "is not ordered");
}

#[test]
fn passwords_never_appear() {
    let rig = Rig::bare();
    let wrong = setting(RABBIT).replace(":guest@", ":hunter2@");
    assert!(wrong.contains("hunter2"));
    for (words, code) in [
        (format!("topology create q --broker {wrong}"), 1),
        (format!("topology create {wrong}"), 2),
        (format!("topology create q {wrong}"), 2),
        (format!("topology create q --ordered={wrong}"), 2),
        (wrong.clone(), 2),
        ("topology create q --broker nats://user:hunter2@127.0.0.1".into(), 2),
        ("topology create --help".into(), 0),
    ] {
        let mut command = rig.command(&words);
        command.env("ONCEQ_BROKER", &wrong).env("ONCEQ_STORE", &wrong).env("ONCEQ_LOG", "trace");
        let ran = Running::start(&mut command).finish().exits(code, "");
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:#?}");
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (rig, (reader, writer)) = (Rig::bare(), std::io::pipe().unwrap());
    drop(reader);
    let output = rig.command("completions bash").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
