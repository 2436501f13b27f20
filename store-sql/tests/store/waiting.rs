//! Waiting rows: lines, leases, listing and pruning.

use std::time::Duration;

use futures_util::future::join_all;
use onceq_core::store::*;
use onceq_core::{Message, Reason, Verdict};

use crate::lab::*;

run_on!(postgres, sqlite => [
    a_line_goes_by_rank_then_position,
    only_a_head_whose_number_has_come_wakes,
    due_rows_are_leased_longest_due_first,
    racing_workers_lease_each_row_once,
    only_the_token_renews_or_hands_back,
    renewing_does_not_wait_for_a_lock,
    rows_are_filtered_and_paged,
    the_backlog_counts_each_kind_of_wait,
    pruning_keeps_what_is_still_needed,
    a_damaged_message_does_not_stop_its_queue,
]);

fn ids(due: &Due) -> Vec<&str> {
    due.rows.iter().map(|row| &*row.message.id).collect()
}

async fn a_line_goes_by_rank_then_position(lab: &Lab) {
    let subjects = [keyed("z", "key"), keyed("y", "key"), keyed("a", "key"), keyed("b", "key")];
    let rows = [in_line(9, None), in_line(5, None), in_line(5, None), row(State::Review, None)];
    let puts = subjects.iter().zip(rows).flat_map(|(subject, row)| put(row, Some(message(subject))).subjects);
    let changes = Changes { subjects: puts.collect(), ..Changes::default() };
    lab.open(QUEUE, &subjects, HOUR).await.unwrap().0.commit(changes).await.unwrap();
    lab.change(&subjects[1], put(Row { attempts: 2, ..in_line(5, None) }, None)).await;

    let head = Some(Head { identity: subjects[1].identity, rank: 5 });
    assert_eq!(lab.facts(&keyed("new", "key")).await.line, Line { cursor: None, head, last_rank: 9 });
    assert_eq!(lab.facts(&keyed("new", "other")).await.line, Line::default());
    let stored = lab.listed(State::Behind).await;
    assert!(stored.iter().map(|stored| &stored.subject).eq(&subjects[..3]));
    assert_eq!((stored[1].row.attempts, &stored[1].message), (2, &message(&subjects[1])));

    let corrected = Message::json("other", "2", "effect", "[]");
    lab.change(&subjects[1], put(in_line(5, None), Some(corrected.clone()))).await;
    let replaced = lab.listed(State::Behind).await.remove(1);
    assert_eq!((replaced.position, replaced.message), (stored[1].position, corrected));
}

async fn only_a_head_whose_number_has_come_wakes(lab: &Lab) {
    lab.put(&keyed(3, "key"), Row { lease: Some(Uuid::new_v4()), ..in_line(3, 3) }).await;
    lab.put(&keyed(4, "key"), in_line(4, 0)).await;
    lab.change(&keyed(1, "key"), advance("key", 2)).await;
    assert!(lab.listed(State::Ready).await.is_empty());

    lab.change(&keyed(2, "key"), advance("key", 3)).await;
    let woken = Row { state: State::Ready, wait: Some(NOW), ..in_line(3, None) };
    assert_eq!(lab.facts(&keyed(3, "key")).await.row, Some(woken));
    assert_eq!(ids(&lab.take_due(QUEUE, lease(HOUR), ALL, ALL).await.unwrap()), ["id-3"]);
    lab.change(&keyed(3, "key"), advance("key", None)).await;
    assert_eq!(ids(&lab.take_due(QUEUE, lease(HOUR), ALL, ALL).await.unwrap()), ["id-4"]);
}

async fn due_rows_are_leased_longest_due_first(lab: &Lab) {
    assert_eq!(lab.take_due(QUEUE, lease(HOUR), ALL, ALL).await.unwrap().next, None);
    for (name, wait) in [(1, Some(NOW)), (2, Some(NOW)), (3, Some(NOW)), (4, Some(HOUR)), (5, None)] {
        lab.put(&subject(name), row(State::Retry, wait)).await;
    }
    lab.change(&subject(1), put(row(State::Retry, NOW), None)).await;
    lab.put(&subject(6), row(State::Delayed, Duration::MAX)).await;

    let expiring = lease(NOW);
    let due = lab.take_due(QUEUE, expiring, ALL, 1).await.unwrap();
    assert_eq!((ids(&due), due.next, due.rows[0].row.lease), (vec!["id-2"], Some(NOW), Some(expiring.token)));
    assert_eq!(ids(&lab.take_due(QUEUE, lease(HOUR * 2), 1, ALL).await.unwrap()), ["id-3"]);
    let due = lab.take_due(QUEUE, lease(HOUR / 10), ALL, ALL).await.unwrap();
    assert_eq!((ids(&due), due.rows[0].deliveries, due.rows[1].deliveries), (vec!["id-1", "id-2"], 1, 2));
    assert!(about_an_hour(due.next));
    assert!(lab.take_due(QUEUE, lease(HOUR), ALL, ALL).await.unwrap().rows.is_empty());
}

async fn racing_workers_lease_each_row_once(lab: &Lab) {
    for name in 0..60 {
        lab.put(&subject(name), row(State::Ready, NOW)).await;
    }
    let labs = [lab.clone(), lab.again().await];
    let worker = async |lab: &Lab| {
        let mut taken = Vec::new();
        while let Due { rows, .. } = lab.take_due(QUEUE, lease(HOUR), 3, ALL).await.unwrap()
            && !rows.is_empty()
        {
            taken.extend(rows.into_iter().map(|row| row.identity));
        }
        taken
    };
    let mut taken = join_all(labs.iter().cycle().take(6).map(worker)).await.concat();
    let mut all: Vec<_> = (0..60).map(|name| subject(name).identity).collect();
    taken.sort();
    all.sort();
    assert_eq!(taken, all);
}

/// A leased row and a claim, both expired.
async fn expired_holds(lab: &Lab) -> (Uuid, [Hold; 2]) {
    let (Subject { identity, effect_key, .. }, lease) = (subject(1), lease(NOW));
    lab.put(&subject(1), row(State::Ready, NOW)).await;
    lab.take_due(QUEUE, lease, ALL, ALL).await.unwrap();
    lab.change(&subject(1), ledger(LedgerChange::Claim(lease))).await;
    (
        lease.token,
        [Hold::Row { identity, token: lease.token }, Hold::Claim { effect_key, token: lease.token }],
    )
}

async fn is_extended(lab: &Lab) -> bool {
    let claim = lab.ledger_entry(QUEUE, "effect-1").await.unwrap().unwrap().claim;
    about_an_hour(claim) && about_an_hour(lab.listed(State::Ready).await[0].row.wait)
}

async fn only_the_token_renews_or_hands_back(lab: &Lab) {
    let ((token, holds), identity, stranger) =
        (expired_holds(lab).await, subject(1).identity, Uuid::new_v4());
    let wrong = [
        Hold::Row { identity, token: stranger },
        Hold::Row { identity: stranger, token },
        Hold::Claim { effect_key: "effect-1".into(), token: stranger },
    ];
    assert_eq!(lab.renew(QUEUE, &wrong, HOUR).await.unwrap(), [false; 3]);
    assert_eq!(lab.renew("test.other", &holds, HOUR).await.unwrap(), [false; 2]);
    assert!(!is_extended(lab).await);
    assert_eq!(lab.renew(QUEUE, &holds, HOUR).await.unwrap(), [true; 2]);
    eventually(async || is_extended(lab).await.then_some(())).await;

    lab.hand_back(QUEUE, &[(identity, stranger), (stranger, token)]).await.unwrap();
    assert!(is_extended(lab).await);
    lab.hand_back(QUEUE, &[(identity, token)]).await.unwrap();
    assert_eq!(lab.facts(&subject(1)).await.row, Some(row(State::Ready, NOW)));
    assert_eq!(lab.take_due(QUEUE, lease(HOUR), ALL, ALL).await.unwrap().rows[0].deliveries, 1);
}

async fn renewing_does_not_wait_for_a_lock(lab: &Lab) {
    let (_, holds) = expired_holds(lab).await;
    let (mut transaction, _) = lab.begin(&subject(1)).await;
    lab.handle(&mut transaction, "UPDATE @waiting SET starts = 0").await.unwrap();
    assert_eq!(lab.renew(QUEUE, &holds, HOUR).await.unwrap(), [true; 2]);
    transaction.rollback().await.unwrap();

    // Someone else's transaction, which on SQLite holds the only lock, must not cost the renewal.
    let (transaction, _) = lab.begin(&subject(2)).await;
    assert_eq!(lab.renew(QUEUE, &holds, HOUR).await.unwrap(), [true; 2]);
    transaction.rollback().await.unwrap();
    eventually(async || is_extended(lab).await.then_some(())).await;
}

async fn rows_are_filtered_and_paged(lab: &Lab) {
    for name in 0..6 {
        let verdict = Verdict::new([Reason::Failed, Reason::Panicked][name % 2], "why", None);
        let mut message = message(&subject(name));
        message.kind = format!("kind-{}\0", name % 3);
        let row = Row { verdict: Some(verdict), ..row(State::Review, None) };
        lab.change(&subject(name), put(row, Some(message))).await;
    }
    lab.put(&subject(6), row(State::Retry, HOUR)).await;
    let (all, after) = (filter(State::Review), lab.listed(State::Review).await[1].position);
    let cases = [
        (all.clone(), "012345"),
        (Filter { reason: Some(Reason::Panicked), ..all.clone() }, "135"),
        (Filter { kind: Some("kind-2\0".into()), ..all.clone() }, "25"),
        (Filter { ids: ["id-4", "id-6", "id-1"].map(Into::into).into(), ..all.clone() }, "14"),
        (Filter { after, max_rows: 3, ..all.clone() }, "234"),
        (Filter { max_bytes: 0, ..all.clone() }, "0"),
    ];
    for (filter, expected) in cases {
        let found = lab.rows(QUEUE, &filter).await.unwrap();
        assert_eq!(found.iter().map(|row| &row.subject.id[3..]).collect::<String>(), expected, "{filter:?}");
    }
}

async fn the_backlog_counts_each_kind_of_wait(lab: &Lab) {
    lab.put(&subject(1), row(State::Retry, HOUR)).await;
    lab.put(&keyed(2, "a"), Row { state: State::Review, ..in_line(0, None) }).await;
    lab.put(&keyed(3, "a"), in_line(0, 0)).await;
    lab.put(&keyed(4, "a"), in_line(0, 0)).await;
    lab.put(&keyed(5, "b"), row(State::Discarded, None)).await;
    let outbox = vec![entry("direct", None), OutboxEntry { queue: None, ..entry("routed", None) }];
    lab.change(&subject(6), Changes { outbox, ..apply() }).await;

    let found = lab.backlog(None).await.unwrap();
    let oldest_review = Some(found[1].oldest_review.filter(|age| *age > NOW && *age < HOUR).unwrap());
    let queue = Backlog {
        queue: QUEUE.into(),
        waiting: 1,
        behind: 2,
        blocked_keys: 1,
        review: 1,
        oldest_review,
        outbox: 1,
    };
    assert_eq!(found, [Backlog { queue: "test".into(), outbox: 1, ..Backlog::default() }, queue]);
    assert_eq!(lab.backlog(Some("test")).await.unwrap(), found[..1]);
}

async fn pruning_keeps_what_is_still_needed(lab: &Lab) {
    lab.change(&keyed(1, "bare"), apply()).await;
    lab.change(&keyed(2, "numbered"), advance("numbered", 3)).await;
    lab.change(&subject(3), ledger(LedgerChange::Claim(lease(NOW)))).await;
    lab.put(&subject(4), row(State::Discarded, None)).await;
    lab.put(&keyed(5, "lined"), in_line(0, 0)).await;
    lab.open("test.other", &[subject(1)], HOUR).await.unwrap().0.commit(apply()).await.unwrap();

    assert_eq!(lab.prune(None, HOUR).await.unwrap(), Pruned::default());
    assert_eq!(lab.prune(None, Duration::MAX).await.unwrap(), Pruned::default());
    assert_eq!(lab.prune(Some(QUEUE), NOW).await.unwrap(), Pruned { ledger: 2, tombstones: 1 });
    assert_eq!(lab.prune(None, NOW).await.unwrap(), Pruned { ledger: 1, tombstones: 0 });
    assert_eq!(lab.count("@keys WHERE sequence_key = 'bare'").await, 0);
    assert_eq!(lab.facts(&keyed(6, "numbered")).await.line.cursor, Some(3));
    assert!(lab.facts(&keyed(6, "lined")).await.line.head.is_some());
    assert!(matches!(lab.facts(&subject(3)).await.ledger, Ledger::Claimed { .. }));
}

async fn a_damaged_message_does_not_stop_its_queue(lab: &Lab) {
    lab.put(&keyed(1, "key"), row(State::Ready, NOW)).await;
    lab.sql("UPDATE @waiting SET message = substr(message, 3, 10)").await;
    lab.put(&subject(2), row(State::Ready, NOW)).await;

    let due = lab.take_due(QUEUE, lease(HOUR), ALL, ALL).await.unwrap();
    assert_eq!(ids(&due), ["id-1", "id-2"]);
    let damaged = &due.rows[0].message;
    assert_eq!(damaged.body, message(&keyed(1, "key")).to_stored()[2..12]);
    assert_eq!((&*damaged.effect_key, damaged.sequence_key.as_deref()), ("effect-1", Some("key")));
    assert!(damaged.extensions.contains_key("onceq"), "the engine would not send it to review");
    assert_eq!(lab.listed(State::Ready).await[0].message, *damaged);
}
