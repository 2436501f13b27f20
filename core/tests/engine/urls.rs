//! A server's URL is read whole, and its password is never shown.

use onceq_core::backend::{ServerUrl, redact};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;

use crate::support::seeded;

/// All that a user could be shown of this URL.
fn shown(url: &str) -> String {
    let parsed = url.parse::<ServerUrl>();
    let refusal = parsed.as_ref().map(|parsed| parsed.refuse_rest(&[]));
    format!("{} {parsed:?} {refusal:?}", redact(url))
}

#[test]
fn redaction_keeps_what_is_no_secret() {
    for (url, redacted) in [
        ("amqp://app:pw@a:5672,b/vhost?namespace=x", "amqp://app:***@a:5672,b/vhost?namespace=x"),
        ("kafka://a?sasl.password=pw&sasl.username=app", "kafka://a?sasl.password=***&sasl.username=app"),
        ("sqlite:///data/a=1/keep.db", "sqlite:///data/a=1/keep.db"),
    ] {
        assert_eq!(redact(url), redacted);
    }
}

#[test]
fn a_password_in_an_odd_place_is_not_shown() {
    for url in [
        "host=db user=app password=XYZ",
        "postgres://db;pwd=XYZ",
        "postgres://db/app?%70assword=XYZ",
        "app:XYZ://XYZ@db",
        "amqp://app:1?XYZ@host",
        "amqp://app:1?XYZ&XYZ=XYZ@host",
    ] {
        assert!(!shown(url).contains("XYZ"), "{}", shown(url));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_part_of_an_unescaped_password_is_shown(password in "[XYZ1:/?#@=&%, ]{1,10}") {
        let shown = shown(&format!("amqp://app:{password}@host:5672/vhost?namespace=x"));
        prop_assert!(!shown.contains(['X', 'Y', 'Z']), "{shown}");
    }

    #[test]
    fn an_escaped_password_is_read_and_not_shown(password in "XYZ\\PC{0,12}") {
        let escaped = utf8_percent_encode(&password, NON_ALPHANUMERIC);
        let text = format!("kafka://app:{escaped}@a,b:9092?ssl.key.password={escaped}");
        let mut url: ServerUrl = text.parse().unwrap();
        prop_assert_eq!(url.take("ssl.key.password").unwrap(), Some(password.clone()));
        prop_assert_eq!((url.password, url.hosts), (Some(password), vec!["a".into(), "b:9092".into()]));
        prop_assert!(!shown(&text).contains("XYZ"));
    }
}
