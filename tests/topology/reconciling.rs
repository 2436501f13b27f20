//! Plan, apply, repair and removal, in memory and on virtual time.

use std::future::pending;
use std::sync::Arc;

use futures_util::future::join_all;
use onceq::backend::{Backend, Existing, Part};
use onceq::store::Store;
use onceq::topology::Change::*;
use onceq::topology::{Entry, Event, ROUTE_TTL, Reconciler, Topology, canary};
use onceq::{ErrorKind, Failure, Process, Pull, Retry};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::support::*;

/// Runs a cycle each second for a minute.
async fn keep_applying(bench: &Bench) -> Vec<Event> {
    let mut events = Vec::new();
    for _ in 0..60 {
        sleep(SECOND).await;
        events.extend(bench.apply([]).await);
    }
    events
}

async fn with_billing() -> Bench {
    let bench = Bench::new();
    bench.apply([subscriber("billing")]).await;
    bench
}

#[tokio::test(start_paused = true)]
async fn a_plan_changes_nothing_and_apply_does_it_once() {
    let bench = Bench::new();
    let entries = [subscriber("billing"), Entry::internal("billing", "mail").ordered()];
    let plan = bench.reconciler(entries.clone()).plan().await.unwrap();
    assert_eq!(
        lines(&plan),
        [
            "+ create  billing.order.placed: shop.billing.order.placed",
            "+ route   billing.order.placed: order.placed",
            "+ create  internal:billing.mail: shop--internal.billing.mail--ordered",
        ]
    );
    let catalog = bench.store.catalog().unwrap();
    assert!(
        bench.broker.list("shop").await.unwrap().is_empty() && catalog.version("shop").await.unwrap() == 0
    );

    assert_eq!(bench.apply(entries.clone()).await, plan);
    let version = catalog.version("shop").await.unwrap();
    assert_eq!(bench.apply(entries).await, []);
    assert_eq!(catalog.version("shop").await.unwrap(), version);
}

#[tokio::test(start_paused = true)]
async fn a_plan_or_an_idle_cycle_over_500_queues_is_one_call() {
    let bench = Bench::new();
    let reconciler = bench.reconciler((0..500).map(|number| subscriber(&format!("system-{number}"))));
    assert_eq!(reconciler.plan().await.unwrap().len(), 1000);
    assert_eq!(*bench.broker.calls.lock(), ["survey"]);
    reconciler.apply().await.unwrap();
    bench.broker.calls.lock().clear();
    assert_eq!((reconciler.plan().await.unwrap(), reconciler.apply().await.unwrap()), (vec![], vec![]));
    assert_eq!(*bench.broker.calls.lock(), ["survey", "survey"]);
}

#[tokio::test(start_paused = true)]
async fn a_route_opens_only_once_its_queue_exists() {
    let bench = Bench::new();
    *bench.broker.refused.lock() = BILLING.into();
    let absent = subscriber("audit").attached(Existing { name: "theirs".into(), group: None });
    let events = bench.apply([absent, subscriber("billing"), subscriber("shipping")]).await;
    assert_eq!(changes(&events), [Failed, Failed, Created, Routed]);
    bench.bus.publish(&Order(1)).await.unwrap();
    bench.broker.refused.lock().clear();
    assert_eq!(changes(&bench.apply([]).await), [Failed, Created, Routed]);
    bench.bus.publish(&Order(2)).await.unwrap();
    assert_eq!((bench.ready(BILLING).await, bench.ready(SHIPPING).await), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn verify_only_routes_to_what_exists_and_touches_nothing() {
    let bench = Bench::new();
    bench.broker.inner.create(&address(BILLING)).await.unwrap();
    let verify = async |entries: &[Entry]| {
        let reconciler = Reconciler::new(&bench.bus.verify_only()).store(bench.store.clone()).grace(GRACE);
        changes(&reconciler.declare(Topology::new(entries.to_vec()).unwrap()).apply().await.unwrap())
    };
    assert_eq!(verify(&[subscriber("billing"), subscriber("shipping")]).await, [Routed, Failed]);
    verify(&[subscriber("billing").removed(), subscriber("shipping").removed()]).await;
    for _ in 0..3 {
        sleep(GRACE).await;
        assert_eq!(verify(&[]).await, [Waiting]);
    }
    assert!(bench.broker.calls.lock().iter().all(|call| ["survey", "count"].contains(call)));
}

#[tokio::test(start_paused = true)]
async fn drift_is_named_once_and_destroys_nothing() {
    let bench = with_billing().await;
    bench.bus.publish(&Order(1)).await.unwrap();
    *bench.broker.drift.lock() = vec!["it has a TTL".into()];
    let told = Arc::new(Mutex::new(Vec::new()));
    let tell = told.clone();
    let reconciler = bench.reconciler([subscriber("billing").ordered()]).interval(SECOND);
    reconciler.on_event(move |event| tell.lock().push(event.clone())).run_until(sleep(GRACE)).await.unwrap();
    let told = told.lock().clone();
    assert_eq!(changes(&told), [Drift, Drift]);
    assert!(told[0].detail.contains("another `ordered`") && told[1].detail == "it has a TTL");
    bench.bus.publish(&Order(2)).await.unwrap();
    assert_eq!(bench.ready(BILLING).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_queue_of_the_other_order_gets_no_twin() {
    let bench = Bench::new();
    bench.bus.queue(BILLING).await.unwrap();
    assert_eq!(changes(&bench.apply([subscriber("billing").ordered()]).await), [Failed]);
    assert!(!bench.broker.exists(&address(BILLING).with_order(true)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_wipe_is_reported_even_if_consumers_have_made_their_queues_again() {
    let bench = with_billing().await;
    bench.broker.delete(&address(BILLING)).await.unwrap();
    assert_eq!(changes(&bench.apply([]).await), [Restored]);
    bench.broker.delete(&canary("shop").unwrap()).await.unwrap();
    assert_eq!(changes(&bench.reconciler([]).plan().await.unwrap()), [Rebuilt]);
    assert_eq!(changes(&bench.apply([]).await), [Rebuilt]);
    assert_eq!(bench.apply([]).await, []);
}

#[tokio::test(start_paused = true)]
async fn replicas_agree_and_report_each_change_once() {
    let bench = Bench::new();
    let replicas: Vec<_> = (0..8).map(|_| bench.other_process()).collect();
    let all =
        async |entries: &[Entry]| join_all(replicas.iter().map(|r| r.apply(entries.to_vec()))).await.concat();
    assert_eq!(changes(&all(&[subscriber("billing")]).await), [Created, Routed]);
    for replica in &replicas {
        replica.bus.outbox_entries(&Order(1)).await.unwrap();
    }
    let mut events = all(&[subscriber("billing").removed()]).await;
    for _ in 0..30 {
        sleep(SECOND).await;
        events.extend(all(&[]).await);
    }
    events.retain(|event| event.change != Waiting);
    assert_eq!(changes(&events), [Unrouted, Marked, Removed]);
    assert_eq!(bench.broker.calls.lock().iter().filter(|call| **call == "delete").count(), 1);
    assert!(!bench.exists(BILLING).await);
}

#[tokio::test(start_paused = true)]
async fn an_absent_line_or_a_wrong_row_removes_nothing() {
    let bench = with_billing().await;
    assert_eq!(changes(&bench.apply([subscriber("shipping")]).await), [Created, Routed]);
    let wrong = [Entry::subscription("billing", "x").in_queue(KIND).ordered(), subscriber("not a name")];
    bench.store.catalog().unwrap().declare("shop", &wrong).await.unwrap();
    assert_eq!(changes(&bench.apply([subscriber("audit")]).await), [Failed, Failed, Created, Routed, Drift]);
    keep_applying(&bench).await;
    bench.bus.publish(&Order(1)).await.unwrap();
    assert_eq!(bench.ready(BILLING).await, 1);
}

#[tokio::test(start_paused = true)]
async fn removal_waits_for_the_grace_period_and_for_a_second_fresh_count() {
    let bench = with_billing().await;
    bench.broker.counts.lock().staleness = 5 * SECOND;
    assert_eq!(changes(&bench.apply([subscriber("billing").removed()]).await), [Unrouted, Marked]);
    assert_eq!(bench.bus.publish(&Order(1)).await.unwrap_err().kind(), ErrorKind::NotFound);
    for (pause, why) in
        [(GRACE - SECOND, "grace period"), (SECOND, "counted again"), (4 * SECOND, "counted again")]
    {
        sleep(pause).await;
        assert!(bench.apply([]).await[0].detail.contains(why));
    }
    sleep(SECOND).await;
    assert_eq!(changes(&bench.apply([]).await), [Removed]);
    assert!(!bench.exists(BILLING).await && keep_applying(&bench).await.is_empty());

    assert_eq!(changes(&bench.apply([subscriber("billing").ordered()]).await), [Created, Routed]);
    assert!(bench.bus.queue(BILLING).await.unwrap().is_ordered());
}

#[tokio::test(start_paused = true)]
async fn anything_that_a_queue_holds_keeps_it() {
    for held in ["1 ready", "1 in flight", "1 delayed", "1 in review", "1 in the outbox", "does not show"] {
        for stored in [false, true] {
            let bench = with_billing().await;
            let queue = bench.bus.queue(BILLING).await.unwrap();
            let fail = async move |_: Order| {
                Err(if held == "1 delayed" {
                    Failure::temporary("later")
                } else {
                    Failure::permanent("never")
                })
            };
            let consumer = queue.consumer().process(Process::default()).retry(Retry::delays([900 * SECOND]));
            let receiver = queue.receiver(Pull::default()).await.unwrap();
            let mut _delivery = None;
            match held {
                "1 in the outbox" => bench.store.enqueue(queue.outbox_entry(&Order(1)).unwrap()),
                "does not show" => bench.broker.counts.lock().partial = true,
                _ => drop(queue.publish(&Order(1)).await.unwrap()),
            }
            if held == "1 in flight" {
                _delivery = Some(receiver.receive().await.unwrap());
            } else {
                receiver.close().await.unwrap();
            }
            if ["1 delayed", "1 in review"].contains(&held) && stored {
                consumer.store(bench.store.clone()).on(fail).run_until(sleep(SECOND)).await.unwrap();
            } else if ["1 delayed", "1 in review"].contains(&held) {
                consumer.on(fail).run_until(sleep(SECOND)).await.unwrap();
            }
            bench.apply([subscriber("billing").removed()]).await;
            let last = keep_applying(&bench).await.pop().unwrap();
            assert!(last.change == Waiting && last.detail.contains(held), "{held}: {last}");
            assert!(bench.exists(BILLING).await);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_at_the_last_moment_or_a_silent_store_stops_the_deletion() {
    let bench = with_billing().await;
    bench.apply([subscriber("billing").removed()]).await;
    sleep(GRACE).await;
    bench.apply([]).await;
    sleep(SECOND).await;
    *bench.broker.extra_ready.lock() = vec![1, 0];
    assert_eq!(
        lines(&bench.apply([]).await),
        ["! fail    billing.order.placed: not deleted after all: it holds 1 ready"]
    );
    let blind = Reconciler::new(&bench.bus).store(Remote::of(&bench.store)).grace(GRACE);
    for _ in 0..3 {
        sleep(GRACE).await;
        assert!(blind.apply().await.unwrap()[0].detail.contains("cannot be counted"));
    }
    assert!(bench.exists(BILLING).await);
}

#[tokio::test(start_paused = true)]
async fn a_removal_can_be_called_off_and_a_shared_queue_goes_with_its_last_route() {
    let (bench, other) = (with_billing().await, Entry::subscription("billing", "other").in_queue(KIND));
    bench.apply([other.clone()]).await;
    assert_eq!(changes(&bench.apply([subscriber("billing").removed()]).await), [Unrouted]);
    assert_eq!(changes(&bench.apply([other.removed()]).await), [Unrouted, Marked]);
    sleep(GRACE).await;
    bench.apply([]).await;
    assert_eq!(changes(&bench.apply([subscriber("billing")]).await), [Unmarked, Routed]);
    assert!(keep_applying(&bench).await.is_empty() && bench.exists(BILLING).await);
}

#[tokio::test(start_paused = true)]
async fn a_running_consumer_does_not_bring_a_removed_queue_back() {
    let bench = with_billing().await;
    let service = bench.other_process();
    let consumer = service.bus.queue(BILLING).await.unwrap().consumer().process(Process::default());
    let consumer = consumer.store(service.store).on(async |_: Order| Ok(()));
    let monitor = consumer.monitor();
    let _running = background(consumer.run_until(pending()));
    bench.apply([subscriber("billing").removed()]).await;
    let events = keep_applying(&bench).await;
    assert_eq!(events.last().unwrap().change, Removed);
    assert_eq!(events.iter().filter(|event| event.change == Marked).count(), 0);
    assert!(!bench.exists(BILLING).await);
    assert!(monitor.health().to_string().contains("removed from the topology"), "{}", monitor.health());
    assert_eq!(service.bus.queue(BILLING).await.unwrap_err().kind(), ErrorKind::NotFound);

    // A process that knows no topology can, and the queue is then drained and removed again.
    bench.other_process().bus.queue(BILLING).await.unwrap();
    assert_eq!(changes(&bench.apply([]).await), [Marked]);
}

#[tokio::test(start_paused = true)]
async fn what_onceq_did_not_make_is_never_deleted() {
    let bench = Bench::new();
    bench.broker.make_by_hand(BILLING).await;
    bench.broker.make_by_hand("theirs").await;
    let theirs = Existing { name: address("theirs").name(Part::Main), group: None };
    let entries = [subscriber("billing"), subscriber("shipping").attached(theirs)];
    bench.apply(entries.clone()).await;
    bench.apply(entries.map(Entry::removed)).await;
    let mut events = keep_applying(&bench).await;
    events.retain(|event| event.change != Waiting);
    assert_eq!(changes(&events), [Removed, Removed]);
    assert!(bench.exists(BILLING).await && bench.exists("theirs").await);
    assert!(!bench.broker.list("shop").await.unwrap().iter().any(|name| name.contains("shipping")));
}

#[tokio::test(start_paused = true)]
async fn a_grace_period_within_the_life_of_a_route_is_refused() {
    let error = Bench::new().reconciler([]).grace(ROUTE_TTL).run_until(pending()).await.unwrap_err();
    assert!(error.to_string().contains("must be longer"), "{error}");
}
