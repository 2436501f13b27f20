//! Changes to an account apply in order. One that fails stops its own account until a person replays it.
//! It needs no server: `cargo run --example accounts --features sqlite`.

use onceq::{Failure, Replay, Select, Sqlite, Task, Tx, sqlx};
use std::{env, time::Duration};

#[derive(serde::Serialize, serde::Deserialize)]
struct Change {
    account: String,
    number: u64,
    amount: i64,
}

impl Task for Change {
    const KIND: &str = "account.change";
    const SCHEMA: &str = "1";
    fn effect_key(&self) -> String {
        format!("{}:change-{}", self.account, self.number)
    }
    fn sequence_key(&self) -> Option<String> {
        Some(self.account.clone())
    }
    fn sequence(&self) -> Option<u64> {
        Some(self.number)
    }
}

async fn apply(change: Change, tx: &mut Tx<Sqlite>) -> Result<(), Failure> {
    let update = "UPDATE accounts SET balance = balance + $1 WHERE name = $2 RETURNING balance";
    let update = sqlx::query_scalar(update).bind(change.amount).bind(&change.account);
    let balance: i64 = update.fetch_one(tx.connection()).await?;
    if balance < 0 {
        return Err(Failure::permanent(format!("{} would be overdrawn by {}", change.account, -balance)));
    }
    Ok(())
}

async fn show_balances(store: &Sqlite) -> sqlx::Result<()> {
    let all = sqlx::query_as("SELECT name, balance FROM accounts ORDER BY name");
    let balances: Vec<(String, i64)> = all.fetch_all(store.pool()).await?;
    println!("balances: {balances:?}");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), onceq::BoxError> {
    let store = Sqlite::connect("sqlite::memory:").await?;
    let tables =
        "CREATE TABLE accounts (name, balance); INSERT INTO accounts VALUES ('north', 0), ('south', 0)";
    sqlx::raw_sql(tables).execute(store.pool()).await?;
    let bus = onceq::connect(&env::var("ONCEQ_BROKER").unwrap_or("memory://".into())).await?;
    let queue = bus.ordered_queue("accounts").await?;
    let work = || queue.consumer().store(store.clone()).on_tx(apply).run_until_idle(Duration::from_secs(1));

    // North's second change overtakes its first on the way, and has a digit too many.
    let changes =
        [("north", 2, -300), ("north", 1, 100), ("north", 3, 5), ("south", 1, 70), ("south", 2, -20)];
    for (account, number, amount) in changes {
        queue.publish(&Change { account: account.into(), number, amount }).await?;
    }
    work().await?;
    show_balances(&store).await?;

    let review = queue.review().store(store.clone());
    for record in review.list(&Select::all()).await? {
        println!("in review: {}: {}", record.message.effect_key, record.error);
        let corrected = Change { amount: -30, ..serde_json::from_slice(&record.message.body)? };
        let how = Replay { payload: Some(corrected.to_message()?.body), ..Replay::default() };
        review.replay(&Select::id(&record.message.id), &how).await?;
    }
    work().await?;
    show_balances(&store).await?;
    bus.close().await;
    Ok(())
}
