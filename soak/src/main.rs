//! A worker for the soak tests to start and kill. It runs until its standard input closes.

use std::env;
use std::time::Duration;

use onceq::{BoxError, Failure, Postgres, Received, Retry, Tx, sqlx};
use onceq_soak::{Change, QUEUE};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt::init();
    let store = Postgres::connect(&env::var("ONCEQ_STORE")?).await?;
    let queue = onceq::connect(&env::var("ONCEQ_BROKER")?).await?.queue(QUEUE).await?;
    let mut consumer = queue.consumer().store(store).on_tx(apply);
    if env::args().any(|argument| argument == "--group-commit") {
        consumer = consumer.group_commit();
    }
    // Only the ordered runs kill workers, and they must not wait long for the dead.
    consumer = match (queue.is_ordered(), queue.bus().capabilities().broker) {
        (false, _) => consumer,
        // Each renewal is a request there, so a short lease needs a small window.
        (true, "sqs") => consumer.lease(Duration::from_secs(6)).max_in_flight(100),
        (true, _) => consumer.lease(Duration::from_secs(3)),
    };
    let test_ended = async { drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await) };
    let retry = Retry::delays([Duration::from_millis(200)]);
    consumer.retry(retry).run_until(test_ended).await?;
    Ok(())
}

async fn apply(received: Received<Change>, tx: &mut Tx<Postgres>) -> Result<(), Failure> {
    let Change { account, number, fails_once } = received.task;
    // The table has no constraint, so it shows whatever the engine lets through.
    let insert = sqlx::query("INSERT INTO effects (account, number, attempt) VALUES ($1, $2, $3)");
    insert.bind(account).bind(number).bind(received.attempt as i32).execute(tx.connection()).await?;
    if fails_once && received.attempt == 1 { Err(Failure::temporary("not yet")) } else { Ok(()) }
}
