//! What holds for every command: options, exit statuses, help and secrets.

use crate::support::{POSTGRES, RABBIT, Rig, Running, setting};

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
fn wrong_use_exits_2_and_names_the_cause() {
    let bare = Rig::bare();
    for words in ["publish q", "work q -- true", "review list q", "topology create q", "ledger show q key"] {
        bare.run(words).exits(2, "ONCEQ_BROKER");
    }
    let rig = Rig::on(RABBIT);
    for (words, cause) in [
        ("", "Usage"),
        ("publish q --broker memory://", "lose everything at exit"),
        ("publish q --delay 5", "a number and a unit"),
        ("publish q --at 2030-01-01T00:00", "--at"),
        ("work q --broker memory:// -- true", "lose everything at exit"),
        ("work q --store memory:// -- true", "lose everything at exit"),
        ("work q", "COMMAND"),
        ("work q --ordered -- true", "--ordered needs a store"),
        ("work q --idempotent -- true", "--idempotent needs a store"),
        ("work q --delivery-limit 2 -- true", "--delivery-limit"),
        ("work q --concurrency 0 -- true", "--concurrency"),
        ("work q --lease 10ms -- true", "at least 1s"),
        ("review show q", "--all"),
        ("review replay q", "--all"),
        ("review replay q a --all", "cannot be used with"),
        ("review replay q --all --payload f", "exactly one id"),
        ("review replay q a --note why", "--note needs a store"),
        ("review discard q a", "needs a store"),
        ("review collect q", "needs a store"),
        ("review list q --reason tired", "attempts-exhausted"),
        ("ledger prune --older-than 1d", "needs a store"),
    ] {
        assert_eq!(rig.run(words).exits(2, cause).stdout, "");
    }
    rig.run("review list q").exits(1, "does not exist");
}

#[test]
fn help_has_examples_and_completions_have_the_options() {
    let rig = Rig::bare();
    for command in ["", "publish", "work", "review", "review replay", "ledger prune", "topology create"] {
        assert!(rig.run(&format!("{command} --help")).ok().stdout.contains("Example"), "{command}");
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(rig.run(&format!("completions {shell}")).ok().stdout.contains("until-idle"), "{shell}");
    }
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
        (format!("publish q {wrong} --broker {}", setting(RABBIT)), 1),
        (
            format!(
                "ledger prune --older-than 1d --store {}",
                setting(POSTGRES).replace(":onceq@", ":hunter2@")
            ),
            1,
        ),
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
