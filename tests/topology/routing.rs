//! Publishing by kind, internal queues, and the cache of routes.

use std::future::pending;
use std::sync::atomic::Ordering::SeqCst;

use onceq::backend::{Backend, Existing, Part};
use onceq::memory::MemoryStore;
use onceq::store::Store;
use onceq::topology::{Entry, ROUTE_TTL};
use onceq::{ErrorKind, Failure, Message, Pull, Relay, Tx};
use tokio::time::sleep;

use crate::support::*;

const MAIL: &str = "internal:billing.mail";

async fn two_subscribers() -> Bench {
    let bench = Bench::new();
    bench.apply([subscriber("billing"), subscriber("shipping")]).await;
    bench
}

async fn ids(bench: &Bench, queue: &str) -> Vec<String> {
    let receiver = bench.bus.queue(queue).await.unwrap().receiver(Pull::default()).await.unwrap();
    receiver.receive_batch(10).await.unwrap().iter().map(|delivery| delivery.message().id.clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn each_subscriber_gets_one_copy_with_one_id() {
    let bench = two_subscribers().await;
    bench.apply([Entry::subscription("audit", "other.kind")]).await;
    let id = bench.bus.publish(&Order(1)).await.unwrap();
    assert_eq!([ids(&bench, BILLING).await, ids(&bench, SHIPPING).await], [[id.clone()], [id]]);
    assert_eq!(bench.ready("audit.other.kind").await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_kind_with_no_subscriber_is_an_error() {
    let bench = Bench::new();
    let error = bench.bus.publish(&Order(1)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::NotFound && error.to_string().contains("no topology"), "{error}");
    bench.apply([Entry::internal("billing", KIND)]).await;
    for error in [bench.bus.publish(&Order(1)).await.err(), bench.bus.outbox_entries(&Order(1)).await.err()] {
        assert!(error.unwrap().to_string().contains("nobody subscribes to \"order.placed\""));
    }
}

#[tokio::test(start_paused = true)]
async fn a_partial_failure_names_the_queues_reached() {
    let bench = two_subscribers().await;
    bench.broker.delete(&address(BILLING)).await.unwrap();
    let error = bench.bus.publish(&Order(1)).await.unwrap_err();
    assert_eq!((error.kind(), error.reached()), (ErrorKind::NotFound, &[SHIPPING.to_owned()][..]));
    assert!(error.to_string().contains(&format!("to {BILLING}:")), "{error}");
    assert_eq!(bench.ready(SHIPPING).await, 1);
}

#[tokio::test(start_paused = true)]
async fn groups_that_share_a_topic_share_its_copy() {
    let bench = Bench::new();
    let name = bench.bus.queue("topic").await.unwrap().address().name(Part::Main);
    let group = |system: &str| {
        subscriber(system).attached(Existing { name: name.clone(), group: Some(system.into()) })
    };
    bench.apply([group("billing"), group("shipping")]).await;
    bench.bus.publish(&Order(1)).await.unwrap();
    assert_eq!(bench.ready("topic").await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_transaction_reaches_subscribers_and_internal_and_attached_queues() {
    let bench = Bench::new();
    let name = bench.bus.queue("theirs").await.unwrap().address().name(Part::Main);
    let attached = Entry::subscription("audit", "billed").attached(Existing { name, group: None });
    let entries = [subscriber("billing"), Entry::internal("billing", "mail").ordered(), attached];
    bench.apply(entries.into_iter().chain([Entry::subscription("books", "billed")])).await;
    bench.bus.publish(&Order(1)).await.unwrap();

    // This process is told of no topology: the consumer's store is enough.
    let service = bench.other_process();
    let handler = async |_: Order, tx: &mut Tx<MemoryStore>| -> Result<(), Failure> {
        tx.publish(MAIL, &Order(2))?;
        tx.publish("audit.billed", &Order(3))?;
        tx.publish_by_kind(Message::json("billed", "1", "4", "{}")).await?;
        assert!(tx.publish_by_kind(Message::json("unwanted", "1", "5", "{}")).await.is_err());
        Ok(())
    };
    let queue = service.bus.as_system("billing").queue(BILLING).await.unwrap();
    let stats = queue.consumer().store(service.store).on_tx(handler).run_until_idle(SECOND).await.unwrap();
    assert_eq!(stats.applied, 1);
    assert_eq!((bench.ready("theirs").await, bench.ready("books.billed").await), (2, 1));
    assert_eq!(bench.bus.status().queue(MAIL).await.unwrap().ready, 1);
}

#[tokio::test(start_paused = true)]
async fn only_its_own_system_publishes_to_an_internal_queue() {
    let bench = Bench::new();
    bench.apply([Entry::internal("billing", "mail")]).await;
    for outsider in [bench.bus.clone(), bench.bus.as_system("shipping")] {
        let queue = outsider.queue(MAIL).await.unwrap();
        assert_eq!(queue.publish(&Order(1)).await.unwrap_err().kind(), ErrorKind::Denied);
        assert!(queue.publish_all([&Order(1)]).await[0].is_err() && queue.outbox_entry(&Order(1)).is_err());
    }
    bench.bus.as_system("billing").queue(MAIL).await.unwrap().publish(&Order(1)).await.unwrap();
    assert_eq!(bench.ready(MAIL).await, 1);
}

#[tokio::test(start_paused = true)]
async fn the_relay_keeps_an_entry_until_each_subscriber_has_one_copy() {
    let (bench, backlog) =
        (Bench::new(), async |store: &MemoryStore| store.backlog(None).await.unwrap().len());
    let [entry] = bench.bus.outbox_entries(&Order(1)).await.unwrap().try_into().unwrap();
    assert_eq!(entry.queue, None);
    bench.store.enqueue(entry);
    let relay = Relay::new(bench.other_process().bus, bench.store.clone());
    let _relay = background(relay.run_until(pending()));
    sleep(30 * SECOND).await;
    assert_eq!(backlog(&bench.store).await, 1);

    bench.apply([subscriber("billing"), subscriber("shipping")]).await;
    bench.broker.delete(&address(BILLING)).await.unwrap();
    sleep(60 * SECOND).await;
    assert_eq!((backlog(&bench.store).await, bench.ready(SHIPPING).await), (1, 1));

    bench.apply([]).await;
    until("the outbox is empty", async || backlog(&bench.store).await == 0).await;
    assert_eq!((bench.ready(BILLING).await, bench.ready(SHIPPING).await), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn publishing_never_asks_the_database_and_goes_on_while_it_is_down() {
    let bench = two_subscribers().await;
    let (publisher, database) = (bench.other_process().bus, Remote::of(&bench.store));
    publisher.follow(database.clone()).await.unwrap();
    let calls = database.calls.load(SeqCst);
    for number in 0..100 {
        publisher.publish(&Order(number)).await.unwrap();
    }
    assert_eq!(database.calls.load(SeqCst), calls);

    database.down.store(true, SeqCst);
    bench.apply([subscriber("audit")]).await;
    sleep(10 * ROUTE_TTL).await;
    publisher.publish(&Order(100)).await.unwrap();
    assert_eq!((bench.ready(BILLING).await, bench.ready("audit.order.placed").await), (101, 0));

    database.down.store(false, SeqCst);
    sleep(2 * SECOND).await;
    publisher.publish(&Order(101)).await.unwrap();
    assert_eq!(bench.ready("audit.order.placed").await, 1);
}

/// On the real clock, which is the one that the cache reads.
#[tokio::test]
async fn routes_expire_even_if_a_change_goes_unnoticed() {
    let bench = two_subscribers().await;
    let (publisher, database) = (bench.other_process().bus, Remote::of(&bench.store));
    database.version_stuck.store(true, SeqCst);
    publisher.follow(database).await.unwrap();
    bench.apply([Entry::subscription("audit", "late")]).await;
    let publish = async || publisher.publish(Message::json("late", "1", "1", "{}")).await.is_ok();
    assert!(!publish().await);
    until("the routes are read again", publish).await;
}
