//! An invoice reminder that goes out once, on whichever broker `ONCEQ_BROKER` names.

use onceq::{Failure, Postgres, Task, Tx, sqlx};
use std::{env, time::Duration};

#[derive(serde::Serialize, serde::Deserialize)]
struct Reminder {
    invoice: i64,
    month: String,
}

impl Task for Reminder {
    const KIND: &str = "invoice.reminder";
    const SCHEMA: &str = "2021-03";
    fn effect_key(&self) -> String {
        format!("invoice-{}:reminder:{}", self.invoice, self.month)
    }
}

async fn remind(task: Reminder, tx: &mut Tx<Postgres>) -> Result<(), Failure> {
    let insert = sqlx::query("INSERT INTO reminders VALUES ($1, $2)");
    insert.bind(task.invoice).bind(task.month).execute(tx.connection()).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), onceq::BoxError> {
    let store = Postgres::connect(&env::var("ONCEQ_STORE")?).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS reminders (invoice int8, month text)")
        .execute(store.pool())
        .await?;
    let queue = onceq::connect(&env::var("ONCEQ_BROKER")?).await?.queue("billing.reminders").await?;
    let reminder = Reminder { invoice: 417, month: "2021-03".into() };
    queue.publish(&reminder).await?;
    queue.publish(&reminder).await?; // sent twice, applied once
    let stats = queue.consumer().store(store).on_tx(remind).run_until_idle(Duration::from_secs(1)).await?;
    println!("{} applied, {} suppressed", stats.applied, stats.duplicates);
    Ok(())
}
