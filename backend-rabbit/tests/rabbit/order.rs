//! Ordered queues: shards, hand-over, and consumers that die.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use futures_util::future::join_all;
use onceq_core::ErrorKind;
use onceq_core::backend::{Backend, Incoming, Intake, Part, Settlement};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Follows every key across all subscriptions.
#[derive(Default)]
struct Witness {
    /// How many messages of each key are finished.
    finished: HashMap<String, u64>,
    redeliveries: usize,
}

impl Witness {
    /// Fails unless the key's messages come one after another, starting no later than its first
    /// unfinished one. `last` is what this subscription has seen and not finished.
    fn see(&mut self, last: &mut HashMap<String, u64>, incoming: &Incoming) {
        let (key, number) =
            (incoming.message.sequence_key.clone().unwrap(), incoming.message.sequence.unwrap());
        let finished = self.finished.get(&key).copied().unwrap_or(0);
        self.redeliveries += usize::from(incoming.delivery_count > 1);
        // A finished one comes again if its ack died with a subscription.
        if number >= finished {
            let expected = last.get(&key).map_or(finished, |last| finished.max(last + 1));
            assert_eq!(number, expected, "{key} is out of order");
            last.insert(key, number);
        }
    }

    fn finish(&mut self, incoming: &Incoming) {
        let finished = self.finished.entry(incoming.message.sequence_key.clone().unwrap()).or_default();
        *finished = (*finished).max(incoming.message.sequence.unwrap() + 1);
    }

    fn total(&self) -> usize {
        self.finished.values().sum::<u64>() as usize
    }
}

#[tokio::test]
async fn the_shard_of_a_key_never_changes() {
    on("classic", async |f| {
        let queue = f.queue(true).await;
        let batch = [
            message(0).in_sequence("invoice-417", None),
            message(1).in_sequence("123456789", None),
            message(2).with_id("no key"),
        ];
        f.send(&queue, Part::Main, &batch.map(Into::into)).await;
        let channel = raw_channel().await;
        let mut found = BTreeMap::new();
        for shard in 0..8 {
            let name = format!("{}.jobs--ordered-{shard}", f.namespace);
            while let Some(got) = channel.basic_get(name.as_str().into(), Default::default()).await.unwrap() {
                found.insert(got.properties.message_id().clone().unwrap().to_string(), shard);
            }
        }
        assert_eq!(json!(found), json!({ "0": 7, "1": 6, "no key": 0 }));
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn order_survives_subscriptions_that_come_and_die_at_random() {
    const TOTAL: usize = 12_000;
    on_both(async |f| {
        let queue = f.queue(true).await;
        for batch in keyed(TOTAL, 24).chunks(500) {
            f.send(&queue, Part::Main, batch).await;
        }
        let witness = Mutex::new(Witness::default());
        let worker = async |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut rabbit = connect(&f.url).await.unwrap();
            while witness.lock().total() < TOTAL {
                let limits = Intake { max_messages: random.usize(1..500), ..intake(Part::Main) };
                // Some die while they subscribe.
                let patience =
                    Duration::from_millis(if random.u8(..8) == 0 { random.u64(..20) } else { 60_000 });
                let Ok(subscribed) = timeout(patience, rabbit.subscribe(&queue, &limits)).await else {
                    continue;
                };
                let subscription = subscribed.unwrap();
                let (mut last, mut held) = (HashMap::new(), Vec::new());
                for _ in 0..random.usize(..8) {
                    let receiving =
                        timeout(Duration::from_millis(20), subscription.receive(random.usize(1..150)));
                    for incoming in receiving.await.unwrap_or(Ok(Vec::new())).unwrap() {
                        witness.lock().see(&mut last, &incoming);
                        held.push(incoming);
                    }
                    let done: Vec<_> = held.drain(..random.usize(..=held.len())).collect();
                    done.iter().for_each(|incoming| witness.lock().finish(incoming));
                    ack(&subscription, &done).await;
                }
                let released =
                    held.iter().filter(|_| random.bool()).map(|one| (one.tag, Settlement::Release));
                subscription.settle(&released.collect::<Vec<_>>()).await.unwrap();
                match random.u8(..3) {
                    0 => subscription.close().await.unwrap(),
                    1 => drop(subscription),
                    _ => {
                        rabbit.close().await;
                        rabbit = connect(&f.url).await.unwrap();
                    }
                }
            }
            rabbit.close().await;
        };
        join_all((0..4).map(worker)).await;
        assert!(witness.lock().redeliveries > TOTAL / 10, "too few died to prove anything");
    })
    .await;
}

#[tokio::test]
async fn shards_move_to_new_workers_only_once_they_are_settled() {
    const TOTAL: usize = 4000;
    on("quorum", async |f| {
        let queue = f.queue(true).await;
        f.send(&queue, Part::Main, &keyed(TOTAL, 40)).await;
        let first = f.subscribe(&queue, Part::Main).await;
        let held = take(&first, 8 * 128).await;
        let mut subscriptions = vec![first];
        for _ in 0..7 {
            subscriptions.push(f.subscribe(&queue, Part::Main).await);
        }
        sleep(Duration::from_millis(500)).await;
        for subscription in &subscriptions {
            assert!(timeout(Duration::ZERO, subscription.receive(1)).await.is_err());
        }

        let mut witness = Witness::default();
        held.iter().for_each(|incoming| witness.finish(incoming));
        ack(&subscriptions[0], &held).await;
        let mut busy = BTreeSet::new();
        while witness.total() < TOTAL {
            for (index, subscription) in subscriptions.iter().enumerate() {
                let Ok(batch) = timeout(Duration::ZERO, subscription.receive(50)).await else { continue };
                for incoming in batch.as_ref().unwrap() {
                    witness.see(&mut HashMap::new(), incoming);
                    witness.finish(incoming);
                }
                ack(subscription, &batch.unwrap()).await;
                busy.insert(index);
            }
        }
        assert_eq!(witness.redeliveries, 0);
        // All eight shards fall to one worker once in two million runs.
        assert!(busy.len() > 1);
    })
    .await;
}

#[tokio::test]
async fn a_worker_that_leaves_during_a_hand_over_stalls_no_shard() {
    on("quorum", async |f| {
        let queue = f.queue(true).await;
        f.send(&queue, Part::Main, &keyed(2000, 40)).await;
        let stays = f.subscribe(&queue, Part::Main).await;
        let held = take(&stays, 8 * 128).await;
        for _ in 0..3 {
            f.subscribe(&queue, Part::Main).await.close().await.unwrap();
        }
        ack(&stays, &held).await;
        for _ in held.len()..2000 {
            ack(&stays, &take(&stays, 1).await).await;
        }
    })
    .await;
}

#[tokio::test]
async fn an_existing_queue_is_ordered_only_with_a_single_active_consumer() {
    for single in [false, true] {
        on("classic", async |f| {
            let queue = f.existing(json!({ "x-single-active-consumer": single })).await.with_order(true);
            let subscribed = f.rabbit.subscribe(&queue, &intake(Part::Main)).await;
            assert_eq!(subscribed.err().map(|error| error.kind()), (!single).then_some(ErrorKind::Invalid));
        })
        .await;
    }
}
