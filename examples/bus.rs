//! A small bus. The shop publishes orders; billing handles them and queues a receipt for itself; shipping
//! pulls them, two at a time. It runs on the broker that `ONCEQ_BROKER` names, or else in memory.

use std::time::Duration;

use onceq::memory::MemoryStore;
use onceq::topology::{Reconciler, Topology};
use onceq::{ErrorKind, Failure, Pull, Task, Tx};
use serde::{Deserialize, Serialize};

const TOPOLOGY: &str = r#"
[systems.billing]
subscriptions = [{ kind = "order.placed" }]
internal = [{ queue = "mail" }]

[systems.shipping]
subscriptions = [{ kind = "order.placed" }]
"#;
const ORDERS: u32 = 3;
const QUIET: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    order: u32,
}

impl Task for OrderPlaced {
    const KIND: &str = "order.placed";
    const SCHEMA: &str = "1";
    fn effect_key(&self) -> String {
        format!("order-{}", self.order)
    }
}

#[derive(Serialize, Deserialize)]
struct Receipt {
    order: u32,
}

impl Task for Receipt {
    const KIND: &str = "mail.receipt";
    const SCHEMA: &str = "1";
    fn effect_key(&self) -> String {
        format!("receipt-{}", self.order)
    }
}

async fn bill(OrderPlaced { order }: OrderPlaced, tx: &mut Tx<MemoryStore>) -> Result<(), Failure> {
    tx.connection().write(format!("invoice for order {order}"));
    tx.publish("internal:billing.mail", &Receipt { order })?;
    Ok(())
}

async fn mail(Receipt { order }: Receipt) -> Result<(), Failure> {
    println!("billing: mailed the receipt for order {order}");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), onceq::BoxError> {
    let bus = onceq::connect(&std::env::var("ONCEQ_BROKER").unwrap_or("memory://".into())).await?;
    let store = MemoryStore::default();
    let reconciler = Reconciler::new(&bus).store(store.clone()).declare(Topology::from_toml(TOPOLOGY)?);
    reconciler.apply().await?.iter().for_each(|event| println!("{event}"));

    for order in 1..=ORDERS {
        bus.publish(&OrderPlaced { order }).await?;
    }

    let shipping = bus.queue("shipping.order.placed").await?;
    let receiver = shipping.receiver(Pull { max_in_flight: 2, ..Pull::default() }).await?;
    let (mut held, mut received) = (Vec::new(), 0);
    while received < ORDERS {
        match receiver.receive().await {
            Ok(delivery) => {
                println!("shipping: packing order {}", delivery.task::<OrderPlaced>()?.order);
                held.push(delivery);
                received += 1;
            }
            Err(error) if error.kind() == ErrorKind::TooManyInFlight => {
                println!("shipping: {error}");
                held.remove(0).ack().await?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    for delivery in held {
        delivery.ack().await?;
    }
    receiver.close().await?;

    let billing = bus.as_system("billing");
    let orders = billing.queue("billing.order.placed").await?;
    orders.consumer().store(store.clone()).on_tx(bill).run_until_idle(QUIET).await?;
    let receipts = billing.queue("internal:billing.mail").await?;
    receipts.consumer().store(store).on_external(mail).run_until_idle(QUIET).await?;

    let intruder = bus.queue("internal:billing.mail").await?.publish(&Receipt { order: 9 }).await;
    println!("shop: {}", intruder.expect_err("only billing reaches its internal queue"));
    bus.close().await;
    Ok(())
}
