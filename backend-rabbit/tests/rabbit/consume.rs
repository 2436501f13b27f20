//! Acknowledgements, leases, prefetch, and the parts that are taken on demand.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use onceq_core::backend::{Backend, Intake, Part, Settlement};
use onceq_core::{ErrorKind, Message};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_straggler_neither_stalls_the_window_nor_gets_acknowledged() {
    on_both(async |f| {
        let queue = f.queue(false).await;
        f.send(&queue, Part::Main, &messages(1001)).await;
        let narrow = Intake { max_messages: 50, ..intake(Part::Main) };
        let subscription = f.rabbit.subscribe(&queue, &narrow).await.unwrap();
        let straggler = take(&subscription, 1).await;
        for first in (1..1001).step_by(40) {
            let batch = take(&subscription, 40).await;
            assert_eq!(numbers(&batch), Vec::from_iter(first..first + 40));
            assert!(batch.iter().all(|incoming| incoming.delivery_count == 1));
            ack(&subscription, &batch).await;
        }
        subscription.close().await.unwrap();
        assert!(straggler[0].lease.is_cancelled());
        ack(&subscription, &straggler).await;
        f.until_ready(&queue, 1).await;
        let again = take(&f.subscribe(&queue, Part::Main).await, 1).await;
        assert_eq!((numbers(&again), again[0].delivery_count), (vec![0], 2));
    })
    .await;
}

#[tokio::test]
async fn a_release_among_acks_comes_again_with_a_higher_count() {
    on_both(async |f| {
        let queue = f.queue(false).await;
        f.send(&queue, Part::Main, &messages(3)).await;
        let subscription = f.subscribe(&queue, Part::Main).await;
        let mut held = take(&subscription, 3).await;
        for count in 2..5 {
            let how = |id| if id == "1" { Settlement::Release } else { Settlement::Ack };
            let batch: Vec<_> =
                held.iter().map(|incoming| (incoming.tag, how(&incoming.message.id))).collect();
            subscription.settle(&batch).await.unwrap();
            held = take(&subscription, 1).await;
            assert_eq!((numbers(&held), held[0].delivery_count), (vec![1], if f.quorum { count } else { 2 }));
        }
    })
    .await;
}

#[tokio::test]
async fn twenty_five_closes_and_drops_lose_nothing() {
    on_both(async |f| {
        let queue = f.queue(false).await;
        for part in [Part::Main, Part::Review] {
            f.send(&queue, part, &messages(5)).await;
            for round in 1..=26 {
                let subscription = f.subscribe(&queue, part).await;
                let held = take(&subscription, 5).await;
                let mut seen = numbers(&held);
                seen.sort_unstable();
                assert_eq!(seen, [0, 1, 2, 3, 4]);
                let count = if f.quorum { round } else { round.min(2) };
                assert!(held.iter().all(|incoming| incoming.delivery_count == count), "{held:?}");
                if round % 5 != 0 {
                    subscription.close().await.unwrap();
                }
            }
        }
    })
    .await;
}

#[tokio::test]
async fn acks_just_before_a_close_all_count() {
    on_both(async |f| {
        for (ordered, part) in [(false, Part::Main), (false, Part::Review), (true, Part::Main)] {
            let queue = f.queue(ordered).await;
            f.send(&queue, part, &keyed(401, 50)).await;
            let subscription = f.subscribe(&queue, part).await;
            // The first stays open, so each of the others takes a frame.
            let held = take(&subscription, 401).await;
            ack(&subscription, &held[1..]).await;
            subscription.close().await.unwrap();
            let left = async || {
                let counts = f.rabbit.count(&queue).await.unwrap();
                if part == Part::Main { counts.ready } else { counts.review }
            };
            until(async || left().await > 0).await;
            assert_eq!(left().await, 1, "{part:?}, ordered: {ordered}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_deleted_queue_cancels_leases_while_nobody_receives() {
    on_both(async |f| {
        for ordered in [false, true] {
            let queue = f.queue(ordered).await;
            f.send(&queue, Part::Main, &messages(100)).await;
            let subscription = f.subscribe(&queue, Part::Main).await;
            let held = take(&subscription, 2).await;
            f.api.delete_queue(&f.rabbit.physical_names(&queue, Part::Main)[0]).await.unwrap();
            soon(held[0].lease.cancelled()).await;
            assert_eq!(subscription.receive(1).await.unwrap_err().kind(), ErrorKind::NotFound);
            assert_eq!(subscription.renew().await.unwrap_err().kind(), ErrorKind::NotFound);
            let again = f.rabbit.subscribe(&queue, &intake(Part::Main)).await;
            assert_eq!(again.unwrap_err().kind(), ErrorKind::NotFound);
        }
    })
    .await;
}

#[tokio::test]
async fn on_demand_takes_only_what_is_asked_for() {
    on_both(async |f| {
        let missing = f.rabbit.subscribe(&f.address("jobs"), &intake(Part::Isolation)).await;
        assert_eq!(missing.unwrap_err().kind(), ErrorKind::NotFound);
        let queue = f.queue(false).await;
        f.send(&queue, Part::Isolation, &messages(5)).await;
        let subscription = f.subscribe(&queue, Part::Isolation).await;
        assert_eq!(numbers(&subscription.receive(2).await.unwrap()), [0, 1]);
        until(async || f.rabbit.count(&queue).await.unwrap().isolated == 3).await;
        let mut rest = subscription.receive(9).now_or_never().transpose().unwrap().unwrap_or_default();
        rest.extend(subscription.receive(9).await.unwrap());
        assert_eq!(numbers(&rest), [2, 3, 4]);
        assert!(subscription.receive(9).await.unwrap().is_empty());
    })
    .await;
}

#[tokio::test]
async fn the_prefetch_follows_the_size_of_messages() {
    on_both(async |f| {
        let queue = f.queue(false).await;
        let one = Arc::new(Message::bytes("job", "1", "effect", vec![7; 512 << 10]));
        let large = vec![one; 50];
        let limits = Intake { max_messages: 200, max_bytes: 4 << 20, ..intake(Part::Main) };
        let subscription = f.rabbit.subscribe(&queue, &limits).await.unwrap();
        let fetches_seven_large = async || {
            f.send(&queue, Part::Main, &large).await;
            let held = take(&subscription, 2).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            let ready = f.rabbit.count(&queue).await.unwrap().ready;
            assert!((42..=43).contains(&ready), "{ready} are left");
            ack(&subscription, &held).await;
            for _ in 2..50 {
                ack(&subscription, &take(&subscription, 1).await).await;
            }
        };
        fetches_seven_large().await;

        f.send(&queue, Part::Main, &messages(1200)).await;
        for _ in 0..1000 {
            ack(&subscription, &take(&subscription, 1).await).await;
        }
        ack(&subscription, &take(&subscription, 200).await).await;

        // The open window lets these through, and then it shrinks.
        f.send(&queue, Part::Main, &large).await;
        for _ in 0..50 {
            ack(&subscription, &take(&subscription, 1).await).await;
        }
        fetches_seven_large().await;
    })
    .await;
}

#[tokio::test]
async fn an_existing_queue_with_no_count_makes_any_redelivery_a_suspect() {
    on("quorum", async |f| {
        let queue = f.existing(json!({ "x-queue-type": "classic" })).await;
        f.send(&queue, Part::Main, &messages(1)).await;
        for count in [1, 3] {
            let subscription = f.subscribe(&queue, Part::Main).await;
            assert_eq!(take(&subscription, 1).await[0].delivery_count, count);
            subscription.close().await.unwrap();
        }
    })
    .await;
}
