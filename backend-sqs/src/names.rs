//! Queue names and FIFO group ids, in the characters and lengths that SQS takes. Users' messages live
//! under them, so the rules never change.

use onceq_core::backend::{Address, Part};
use onceq_core::{Error, Result};
use uuid::Uuid;

const MAX_QUEUE_NAME: usize = 80;
const MAX_GROUP_ID: usize = 128;
const FIFO: &str = ".fifo";
/// Starts every group id that is not a sequence key as it stands.
const DERIVED: &str = "onceq:";

/// The queue that takes a part's messages. SQS delays a message in the queue that will deliver it.
pub(crate) fn physical(queue: &Address, part: Part) -> String {
    let part = if matches!(part, Part::Delay(_)) { Part::Main } else { part };
    let name = queue.name(part);
    match part {
        Part::Main if queue.existing.is_some() => name,
        Part::Main if queue.ordered => name.replace('.', "_") + FIFO,
        _ => name.replace('.', "_"),
    }
}

/// What the names of a namespace's own queues start with.
pub(crate) fn prefix(queue: &Address) -> String {
    format!("{}_", queue.namespace())
}

/// [`physical`], unless it is someone else's queue that cannot do what the address promises.
pub(crate) fn usable(queue: &Address, part: Part) -> Result<String> {
    let name = physical(queue, part);
    if queue.ordered && queue.existing.as_ref().is_some_and(|existing| !is_fifo(&existing.name)) {
        return Err(Error::invalid(format!("{name:?} cannot keep order: only a queue named *{FIFO} does")));
    }
    Ok(name)
}

pub(crate) fn check(name: &str) -> Result<()> {
    let stem = name.strip_suffix(FIFO).unwrap_or(name);
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if stem.is_empty() || name.len() > MAX_QUEUE_NAME || !stem.chars().all(allowed) {
        return Err(Error::invalid(format!(
            "{name:?} cannot name an SQS queue: use up to {MAX_QUEUE_NAME} letters, digits, `-` and `_`"
        )));
    }
    Ok(())
}

pub(crate) fn is_fifo(name: &str) -> bool {
    name.ends_with(FIFO)
}

/// The FIFO group of a sequence key. A message with no key gets a group of its own, to wait for nobody.
pub(crate) fn group_id(key: Option<&str>) -> String {
    let fits =
        |key: &str| (1..=MAX_GROUP_ID).contains(&key.len()) && key.bytes().all(|b| b.is_ascii_graphic());
    match key {
        Some(key) if fits(key) && is_key(key) => key.to_owned(),
        Some(key) => format!("{DERIVED}{}", Uuid::new_v5(&Uuid::nil(), key.as_bytes())),
        None => format!("{DERIVED}{}", Uuid::new_v4()),
    }
}

/// Whether a group id is a sequence key as it stands.
pub(crate) fn is_key(group_id: &str) -> bool {
    !group_id.starts_with(DERIVED)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_pinned() {
        let queue = Address::new("shop", "billing.reminders").unwrap();
        assert_eq!(physical(&queue, Part::Main), "shop_billing_reminders");
        assert_eq!(physical(&queue, Part::Delay(Duration::from_secs(4))), "shop_billing_reminders");
        assert_eq!(physical(&queue, Part::Isolation), "shop_billing_reminders--isolation");
        assert_eq!(physical(&queue, Part::Review), "shop_billing_reminders--review");
        assert_eq!(physical(&queue.with_order(true), Part::Main), "shop_billing_reminders--ordered.fifo");
        assert_eq!(group_id(Some("account-7")), "account-7");
        assert_eq!(group_id(Some("account 7")), "onceq:321decf8-1223-5cf2-bf2d-a30c035fa291");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_own_name_is_valid_and_listed_under_its_namespace(
            namespace in "[a-z]{1,15}(-[a-z]{1,16})?",
            name in "[a-z._-]{1,70}|\\PC{1,60}",
            ordered: bool,
        ) {
            let queue = Address::new(&namespace, &name).unwrap().with_order(ordered);
            for part in queue.own_parts() {
                let name = physical(&queue, part);
                prop_assert!(check(&name).is_ok() && name.starts_with(&prefix(&queue)), "{name}");
            }
        }

        #[test]
        fn a_group_id_is_valid_and_no_key_can_pose_as_it(key in "[!-~]{120,135}|.{0,40}") {
            let id = group_id(Some(&key));
            prop_assert!((1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic()));
            prop_assert!(id == key || group_id(Some(&id)) != id);
        }
    }
}
