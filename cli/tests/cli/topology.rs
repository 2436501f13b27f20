//! `topology plan`, `apply` and `watch`, and `status`.

use onceq::topology::canary;
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const BILLING: &str = "billing.order.placed";
const MAIL: &str = "internal:billing.mail";
const FILE: &str = "[systems.billing]
subscriptions = [{ kind = \"order.placed\" }]
internal = [{ queue = \"mail\", ordered = true }]
";

fn declared(broker: &str) -> Rig {
    let rig = Rig::on(broker).using(&[BILLING, MAIL, canary("any").unwrap().queue()]);
    rig.write("bus.toml", FILE);
    rig
}

#[test]
fn plan_apply_and_status_need_no_store() {
    for broker in [RABBIT, KAFKA, SQS] {
        let rig = declared(broker);
        let plan = rig.run("topology plan bus.toml").ok().stdout;
        assert!(
            plan.starts_with("+ create  billing.order.placed: ") && plan.contains("+ create  internal:"),
            "{plan}"
        );
        rig.run("topology apply bus.toml --verify-only").exits(1, "2 things could not be put right");
        assert_eq!(rig.run("status --json").ok().json(), json!([]));
        assert_eq!(rig.run("topology apply bus.toml").ok().stdout, plan);
        assert_eq!(rig.run("topology apply bus.toml").ok().stdout, "no changes\n");

        let message = r#"{"kind": "order.placed", "effectKey": "1", "payload": {}}"#;
        rig.feed(&format!("publish {BILLING}"), message).ok();
        rig.feed(&format!("publish {MAIL}"), message).exits(1, "is internal");
        let all = rig.run("status --json").ok().json();
        let row = |at: usize| json!([all[at]["queue"], all[at]["ready"], all[at]["ordered"]]);
        assert_eq!([row(0), row(1)], [json!([BILLING, 1, false]), json!([MAIL, 0, true])], "{broker}: {all}");
        assert_eq!(all.as_array().unwrap().len(), 2);
        assert_eq!(all[0]["retentionSeconds"], if broker == SQS { json!(14 * 86_400) } else { json!(null) });
        let table = rig.run(&format!("status {BILLING}")).ok().stdout;
        assert!(table.starts_with("QUEUE") && table.contains("after 14days") == (broker == SQS), "{table}");
        rig.run("status misspelt").exits(1, "does not exist");
    }
}

#[test]
fn a_store_remembers_the_topology_and_its_removals() {
    let rig = declared(SQS).with_sqlite();
    let applied = rig.run("topology apply bus.toml --json").ok().json();
    assert_eq!(applied[1], json!({"change": "routed", "queue": BILLING, "detail": "order.placed"}));
    rig.write("empty.toml", "");
    assert_eq!(rig.run("topology apply empty.toml").ok().stdout, "no changes\n");
    rig.write("bus.toml", FILE.replace("placed\"", "placed\", remove = true"));
    assert!(rig.run("topology apply bus.toml").ok().stdout.contains("- mark    billing.order.placed"));
    assert!(rig.run("status").ok().stdout.contains("marked for removal"));

    let watch = Running::start(&mut rig.command("topology watch --grace 11s --interval 200ms"));
    wait_until("it is removed", || !rig.run("status").ok().stdout.contains(BILLING));
    rig.with_bus(async |bus| bus.backend().delete(bus.queue(MAIL).await.unwrap().address()).await.unwrap());
    wait_until("the other is back", || {
        rig.run(&format!("status {MAIL} --json")).ok().json()[0]["exists"] == true
    });
    watch.signal(Signal::TERM);
    assert!(watch.finish().ok().stdout.contains("- remove  billing.order.placed"));
}

#[test]
fn a_name_that_the_broker_refuses_holds_up_no_other_queue_and_can_be_mended() {
    for broker in [RABBIT, KAFKA, SQS] {
        let rig = declared(broker).with_sqlite().using(&["audit.all"]);
        let audit = "[[systems.audit.subscriptions]]\nkind = 'order.placed'\nqueue = 'all'\n";
        rig.write("bus.toml", format!("{FILE}{audit}existing = 'no such name?'"));
        let lines = rig.run("topology apply bus.toml").exits(1, "1 thing could not be put right").stdout;
        assert!(lines.contains("! fail    audit.all") && lines.contains("+ route   billing"), "{lines}");
        rig.write("bus.toml", audit);
        assert!(rig.run("topology apply bus.toml").ok().stdout.contains("+ route   audit.all"));
    }
}

#[test]
fn wrong_use_is_named_before_any_connection() {
    let rig = Rig::bare();
    rig.write("bus.toml", FILE.replace("ordered", "orderd"));
    rig.run("topology apply bus.toml").exits(1, "bus.toml: line 3");
    rig.run("topology plan absent.toml").exits(1, "absent.toml: cannot read it");
    rig.run("topology watch").exits(2, "needs a store");
    rig.run("topology apply bus.toml --grace 1s").exits(2, "longer than 10s");
    rig.run("topology watch bus.toml --interval 0s").exits(2, "must not be zero");
}
