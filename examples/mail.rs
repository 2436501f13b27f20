//! Mail cannot be rolled back, so it is an external effect: claimed, sent, marked done, and never sent again
//! unless a person says so. It needs no server: `cargo run --example mail`.

use onceq::{Discard, Failure, Received, Select, Task};
use std::{env, io, time::Duration};

#[derive(serde::Serialize, serde::Deserialize)]
struct Welcome {
    to: String,
}

impl Task for Welcome {
    const KIND: &str = "mail.welcome";
    const SCHEMA: &str = "1";
    fn effect_key(&self) -> String {
        format!("welcome:{}", self.to)
    }
}

async fn welcome(mail: Received<Welcome>) -> Result<(), Failure> {
    send(&mail.task.to, mail.attempt).await.map_err(|error| match error.kind() {
        // Nothing was sent, so another attempt is safe.
        io::ErrorKind::ConnectionRefused => Failure::temporary(error),
        _ => Failure::unknown(error),
    })
}

/// Stands in for a mail server, which refuses one connection and leaves one mail unanswered.
async fn send(to: &str, attempt: u32) -> io::Result<()> {
    if to.starts_with("busy") && attempt == 1 {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    println!("sent to {to} at attempt {attempt}");
    if to.starts_with("slow") { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
}

#[tokio::main]
async fn main() -> Result<(), onceq::BoxError> {
    let store = onceq::connect_store(&env::var("ONCEQ_STORE").unwrap_or("memory://".into())).await?;
    let bus = onceq::connect(&env::var("ONCEQ_BROKER").unwrap_or("memory://".into())).await?;
    let queue = bus.queue("mail").await?;
    for to in ["new@example.com", "new@example.com", "busy@example.com", "slow@example.com"] {
        queue.publish(&Welcome { to: to.into() }).await?;
    }
    let consumer = queue.consumer().store(store.clone()).on_external(welcome);
    let stats = consumer.run_until_idle(Duration::from_secs(1)).await?;
    println!("{} applied, {} suppressed, {} retried", stats.applied, stats.duplicates, stats.retries);

    let review = queue.review().store(store);
    for record in review.list(&Select::all()).await? {
        println!("in review: {}: {}", record.message.effect_key, record.reason);
        let note = Some("the mail server's log has it".into());
        let how = Discard { applied: true, note, ..Discard::default() };
        println!("{} marked as sent", review.discard(&Select::id(&record.message.id), &how).await?.count);
    }
    bus.close().await;
    Ok(())
}
