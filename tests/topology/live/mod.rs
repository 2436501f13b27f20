//! A service that is never restarted lives through changes and faults, on each real broker. SQS is its
//! emulator.

mod servers;
mod service;

use onceq::Pull;
use onceq::backend::Address;
use onceq::topology::Change::*;
use tokio::time::sleep;

use self::servers::{Network, Private, setting, url_variable};
use self::service::{BOOKS, MAIL, Service};
use crate::support::*;

macro_rules! on_each_broker {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            on_each_broker!(@ $test: rabbit kafka sqs);
        }
    )+};
    (@ $test:ident: $($broker:ident)+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $broker() {
            super::$test(stringify!($broker)).await;
        }
    )+};
}

on_each_broker!(
    a_deleted_queue_is_back_in_one_cycle,
    a_route_added_in_the_database_delivers,
    an_outage_loses_nothing,
    a_wiped_broker_is_rebuilt,
    a_removed_subscription_goes_once_drained,
);

fn shared(broker: &str) -> String {
    setting(&url_variable(broker))
}

async fn a_deleted_queue_is_back_in_one_cycle(broker: &str) {
    // The test runs the next cycle itself, and these consumers may not help by making their own queues.
    Service::run(&shared(broker), 3600 * SECOND, async |service| {
        let by_hand = service.connect().await;
        for name in [BILLING, BOOKS] {
            service.consume(&service.bus.verify_only(), name).await;
        }
        service.delivers(&[BILLING, BOOKS], 0).await;
        for name in [BILLING, BOOKS] {
            by_hand.backend().delete(by_hand.queue(name).await.unwrap().address()).await.unwrap();
        }
        by_hand.close().await;
        let events = service.reconciler().apply().await.unwrap();
        assert_eq!(changes(&events), [Restored, Restored], "{events:?}");
        service.delivers(&[BILLING, BOOKS], service.next()).await;
    })
    .await;
}

async fn a_route_added_in_the_database_delivers(broker: &str) {
    const AUDIT: &str = "audit.order.placed";
    Service::run(&shared(broker), SECOND, async |service| {
        service.consume(&service.bus, BILLING).await;
        service.delivers(&[BILLING], 0).await;
        service
            .sql("INSERT INTO @topology (namespace, system, kind) VALUES ('{}', 'audit', 'order.placed')")
            .await;
        service.told(Routed, AUDIT, KIND).await;
        service.consume(&service.bus, AUDIT).await;
        until("audit gets an order", async || !service.handled(AUDIT).await.is_empty()).await;
        service.delivers(&[AUDIT], *service.handled(AUDIT).await.first().unwrap()).await;
        service.delivers(&[BILLING], 0).await;
    })
    .await;
}

async fn an_outage_loses_nothing(broker: &'static str) {
    if broker == "sqs" {
        let network = Network::before(&shared(broker)).await;
        outlive(&network.url, async |is_down| _ = network.is_cut.send_replace(is_down)).await;
    } else {
        let server = Private::start(broker).await;
        outlive(&server.url, async |is_down| server.run(if is_down { "kill" } else { "up" }).await).await;
    }
}

async fn outlive(url: &str, set_down: impl AsyncFn(bool)) {
    Service::run(url, SECOND, async |service| {
        for name in [BILLING, BOOKS] {
            service.consume(&service.bus, name).await;
        }
        service.delivers(&[BILLING, BOOKS], 0).await;
        let client = service.connect().await;
        let receiver = client.queue(SHIPPING).await.unwrap().receiver(Pull::default()).await.unwrap();
        let unacked = receiver.receive_batch(5).await.unwrap();
        let numbers: Vec<_> = unacked.iter().map(|delivery| delivery.task::<Order>().unwrap().0).collect();

        set_down(true).await;
        // The client goes during the outage, so only the broker can bring its messages back.
        drop((receiver, unacked));
        client.close().await;
        service.told(Failed, service.bus.namespace(), "").await;
        set_down(false).await;

        service.delivers(&[BILLING, BOOKS], 0).await;
        service.consume(&service.bus, SHIPPING).await;
        service.delivers(&[SHIPPING], 0).await;
        let again = service
            .sql(&format!("SELECT number FROM @handled WHERE queue = '{SHIPPING}' AND redelivered"))
            .await;
        assert!(numbers.iter().all(|number| again.contains(number)), "{numbers:?} are not in {again:?}");
        let events = service.events.lock().clone();
        assert!(events.iter().all(|event| event.change != Rebuilt), "{events:?}");
    })
    .await;
}

async fn a_wiped_broker_is_rebuilt(broker: &'static str) {
    let server = Private::start(broker).await;
    Service::run(&server.url, SECOND, async |service| {
        for name in [BILLING, BOOKS] {
            service.consume(&service.bus, name).await;
        }
        service.delivers(&[BILLING, BOOKS], 0).await;
        server.run("wipe").await;
        server.run("up").await;
        service.told(Rebuilt, service.bus.namespace(), "lost its data").await;
        service.told(Restored, MAIL, "").await;
        service.told(Restored, SHIPPING, "").await;
        let rebuilt = service.next();
        service.consume(&service.bus, SHIPPING).await;
        service.delivers(&[BILLING, BOOKS, SHIPPING], rebuilt).await;
        assert_eq!(service.reconciler().plan().await.unwrap(), []);
    })
    .await;
}

async fn a_removed_subscription_goes_once_drained(broker: &str) {
    Service::run(&shared(broker), SECOND, async |service| {
        let shipping = Address::new(service.bus.namespace(), SHIPPING).unwrap();
        let exists = async || service.bus.backend().exists(&shipping).await.unwrap();
        service.consume(&service.bus, BILLING).await;
        service.delivers(&[BILLING], 0).await;
        let held = service.confirmed(0);
        service.sql("UPDATE @topology SET remove = true WHERE system = 'shipping'").await;
        service.told(Waiting, SHIPPING, "it holds").await;
        let status = service.bus.status().queue(SHIPPING).await.unwrap();
        assert!(status.exists && status.marked && status.ready >= held.len() as u64, "{status:?}");

        service.consume(&service.bus, SHIPPING).await;
        service.told(Removed, SHIPPING, "").await;
        let handled = service.handled(SHIPPING).await;
        assert!(handled.is_superset(&held) && handled.len() as u64 >= status.ready);
        // Its consumer still runs, and has time for several tries at making it again.
        sleep(5 * SECOND).await;
        assert!(!exists().await);
        service.delivers(&[BILLING], 0).await;
    })
    .await;
}
