//! One program for every broker. A cargo feature chooses the client that is compiled in, and its URL:
//! `cargo run --example swap_brokers --features kafka`. `ONCEQ_BROKER` overrides the URL.

use onceq::{Failure, Task};
use std::{env, time::Duration};

const BROKER: &str = if cfg!(feature = "rabbit") {
    "amqp://127.0.0.1"
} else if cfg!(feature = "kafka") {
    "kafka://127.0.0.1:9092"
} else if cfg!(feature = "sqs") {
    "sqs://dummy:dummy@us-east-1?endpoint=http://127.0.0.1:9324"
} else {
    "memory://"
};

#[derive(serde::Serialize, serde::Deserialize)]
struct Resize {
    image: String,
}

impl Task for Resize {
    const KIND: &str = "image.resize";
    const SCHEMA: &str = "1";
    fn effect_key(&self) -> String {
        format!("{}:thumbnail", self.image)
    }
}

/// Resizing twice does no harm, so this is a plain handler and needs no store.
async fn resize(task: Resize) -> Result<(), Failure> {
    println!("resized {}", task.image);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), onceq::BoxError> {
    let bus = onceq::connect(&env::var("ONCEQ_BROKER").unwrap_or(BROKER.into())).await?;
    println!("on {}", bus.capabilities().broker);
    let queue = bus.queue("images").await?;
    queue.publish(&Resize { image: "cat.png".into() }).await?;
    queue.consumer().on(resize).run_until_idle(Duration::from_secs(1)).await?;
    bus.close().await;
    Ok(())
}
