//! The model, its TOML form and its names.

use onceq::backend::{Address, Existing, Part};
use onceq::topology::{Entry, Topology, canary};

use crate::support::*;

const FILE: &str = r#"[systems.billing]
subscriptions = [
  { kind = "order.placed" },
  { kind = "account.opened", queue = "accounts", ordered = true },
  { kind = "account.closed", queue = "accounts", ordered = true, remove = true },
]
internal = [{ queue = "mail" }]

[[systems.shipping.subscriptions]]
kind = "order.placed"
existing = "orders"
group = "shipping"
"#;

#[test]
fn a_file_and_code_give_one_model() {
    let accounts = |kind| Entry::subscription("billing", kind).in_queue("accounts").ordered();
    let topic = Existing { name: "orders".into(), group: Some("shipping".into()) };
    let entries = [
        subscriber("billing"),
        accounts("account.opened"),
        accounts("account.closed").removed(),
        Entry::internal("billing", "mail"),
        subscriber("shipping").attached(topic),
    ];
    let from_code = Topology::new(entries).unwrap();
    assert_eq!(Topology::from_toml(FILE).unwrap(), from_code);
    let from_windows = format!("\u{feff}\r\n\r\n{}\r\n", FILE.replace('\n', " \r\n\r\n"));
    assert_eq!(Topology::from_toml(&from_windows).unwrap(), from_code);
}

#[test]
fn a_mistake_is_named_by_line_and_field() {
    let mistakes = [
        ("ordered = true }", "orderd = true }", "line 4", "unknown field `orderd`"),
        ("internal =", "internals =", "line 7", "unknown field `internals`"),
        ("[systems.billing]", "[system.billing]", "line 1", "unknown field `system`"),
        ("remove = true", "remove = \"yes\"", "line 5", "remove = \"yes\""),
        ("{ kind = \"order.placed\" }", "\"order.placed\"", "line 3", "a table such as"),
        ("{ kind = \"order.placed\" }", "{ queue = \"orders\" }", "line 3", "needs a `kind`"),
        ("{ kind = \"order.placed\" }", "{ kind = \"order.placed \" }", "line 3", "`kind` cannot be"),
        ("{ queue = \"mail\" }", "{ kind = \"mail\" }", "line 7", "takes no `kind`"),
        ("ordered = true, remove", "remove", "line 5", "differ in `ordered`"),
        ("account.closed", "account.opened", "line 5", "are the same"),
        ("existing = \"orders\"", "", "line 9", "`group` needs `existing`"),
        ("systems.billing", "systems.\"bill.ing\"", "line 3", "cannot name a system"),
        ("group = \"shipping\"", "group = shipping", "line 12", "group = shipping"),
    ];
    for (right, wrong, line, why) in mistakes {
        for text in [
            FILE.replace(right, wrong),
            format!("\u{feff}{}", FILE.replace(right, wrong).replace('\n', "\r\n")),
        ] {
            let error = Topology::from_toml(&text).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{line},")) && error.contains(why), "{wrong}: {error}");
        }
    }
}

#[test]
fn names_are_pinned() {
    let name = |entry: Entry, part| address(&entry.name()).with_order(entry.ordered).name(part);
    let long = "a-kind-whose-name-is-far-too-long-for-any-queue-on-sqs";
    assert_eq!(name(subscriber("billing"), Part::Main), "shop.billing.order.placed");
    assert_eq!(name(subscriber("billing"), Part::Review), "shop.billing.order.placed--review");
    assert_eq!(
        name(subscriber("billing").in_queue("all").ordered(), Part::Main),
        "shop.billing.all--ordered"
    );
    assert_eq!(name(Entry::internal("billing", "mail"), Part::Main), "shop--internal.billing.mail");
    assert_eq!(
        name(Entry::subscription("billing", "order_placed"), Part::Main),
        "shop.billing.order-placed--971b7775f5683e11"
    );
    assert_eq!(
        name(Entry::internal("billing", long), Part::Main),
        "shop--internal.billing.a-kind-whose-name-is-fa--aef835083cff4e70"
    );
    assert_eq!(canary("shop").unwrap().name(Part::Main), "shop--internal.onceq.canary");
    assert_eq!(address("internal:billing.mail").qualified(), "shop.internal:billing.mail");
}

#[test]
fn no_user_can_take_the_name_of_an_internal_queue() {
    let internal = address("internal:billing.mail").name(Part::Main);
    assert!(Address::new("shop--internal", "billing.mail").is_err());
    for (namespace, queue) in
        [("shop", "billing.mail"), ("shop", "-internal.billing.mail"), ("shop-internal", "billing.mail")]
    {
        assert_ne!(Address::new(namespace, queue).unwrap().name(Part::Main), internal);
    }
    assert!(Topology::new([Entry::subscription("internal:billing", "mail")]).is_err());
    assert!(Topology::new([Entry::internal("onceq", "canary")]).is_err());
}
