//! Users' messages live under the physical names, so those never change and never collide.

use std::collections::HashMap;
use std::time::Duration;

use onceq_core::backend::{Address, LADDER, Part};

#[test]
fn physical_names_are_pinned() {
    let address = Address::new("shop", "billing.reminders").unwrap();
    let delay = |seconds| Part::Delay(Duration::from_secs(seconds));
    assert_eq!(
        [Part::Main, Part::Isolation, Part::Review, delay(0), delay(63), delay(1 << 20)]
            .map(|part| address.name(part)),
        ["", "--isolation", "--review", "--delay-1s", "--delay-16s", "--delay-16384s"]
            .map(|suffix| format!("shop.billing.reminders{suffix}")),
    );
    assert_eq!(address.qualified(), "shop.billing.reminders");
    assert_eq!(address.with_order(true).name(Part::Main), "shop.billing.reminders--ordered");

    let name = |queue: &str| Address::new("shop", queue).unwrap().name(Part::Main);
    assert_eq!(name("billing_reminders"), "shop.billing-reminders--a8abedaf9b0018f1");
    assert_eq!(name(&"a".repeat(60)), format!("shop.{}--93cf820ac2fee69a", "a".repeat(41)));
}

#[test]
fn names_fit_every_broker_and_never_collide() {
    let long = "x".repeat(29);
    let pieces =
        ["a", "A", ".", "_", "-", "--", " ", "é", "3", "review", "ordered", "fifo", "internal:", &long];
    let (mut rng, mut owners) = (fastrand::Rng::with_seed(1), HashMap::new());
    for _ in 0..10_000 {
        let namespace = rng.choice(["a", "a-a", "a-internal", &"n".repeat(32)]).unwrap().to_owned();
        let queue: String = (0..rng.u8(1..6)).map(|_| rng.choice(pieces).unwrap()).collect();
        let address = Address::new(&namespace, &queue).unwrap();
        let parts = [Part::Main, Part::Isolation, Part::Review].into_iter().chain(LADDER.map(Part::Delay));
        let ordered = address.clone().with_order(true).name(Part::Main);
        let added = ["", ".fifo", "-3"].map(|suffix| format!("{ordered}{suffix}"));
        for (role, name) in parts.map(|part| address.name(part)).chain(added).enumerate() {
            let is_safe = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
            assert!(is_safe && name.len() <= 80, "{name}");
            let owner = (namespace.clone(), queue.clone(), role);
            assert_eq!(*owners.entry(name.replace('.', "_")).or_insert(owner.clone()), owner, "{name}");
        }
    }
}

#[test]
fn a_name_that_cannot_work_is_refused() {
    let long = "x".repeat(256);
    for (namespace, queue) in
        [("", "q"), ("a.b", "q"), ("a--b", "q"), (&long, "q"), ("a", ""), ("a", "q\n"), ("a", &long)]
    {
        assert!(Address::new(namespace, queue).is_err(), "{namespace:?} {queue:?}");
    }
}
