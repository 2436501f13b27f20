//! Every feature in one process, where rustls and OpenSSL must live side by side.

use std::time::Duration;

use onceq::{Failure, Postgres, Queue, Sqlite, Tx, sqlx};
use tokio::time::{sleep, timeout};

use crate::support::*;

async fn insert(change: Change, tx: &mut Tx<Postgres>) -> Result<(), Failure> {
    let if_encrypted = "INSERT INTO changes SELECT $1 FROM pg_stat_ssl WHERE pid = pg_backend_pid() AND ssl";
    sqlx::query(if_encrypted).bind(change.number as i64).execute(tx.connection()).await?;
    Ok(())
}

#[tokio::test]
async fn a_task_crosses_every_broker_and_both_stores_over_tls() {
    let (ca, schema) = (format!("{}/ca.pem", setting("ONCEQ_TLS_DIR")), Schema::new().await);
    let (amqps, kafkas) = (setting("ONCEQ_RABBIT_TLS_PORT"), setting("ONCEQ_KAFKA_TLS_PORT"));
    let sites = [
        Site::on("sqs"),
        Site::at(&format!("amqps://guest:guest@127.0.0.1:{amqps}?cacertfile={ca}")),
        Site::at(&format!(
            "kafkas://onceq:onceq-secret@127.0.0.1:{kafkas}?partitions=1&ssl.ca.location={ca}"
        )),
    ];
    let open = async |site: &Site| onceq::connect(&site.url).await.unwrap().queue("changes").await.unwrap();
    let (sqs, rabbit, kafka) = tokio::join!(open(&sites[0]), open(&sites[1]), open(&sites[2]));
    let sqlite = Sqlite::connect("sqlite::memory:").await.unwrap();
    let postgres = format!("{}&sslmode=verify-full&sslrootcert={ca}", schema.url);
    let postgres = Postgres::connect(&postgres).await.unwrap();
    sqlx::query("CREATE TABLE changes (number int8)").execute(&schema.pool).await.unwrap();

    sqs.publish(&change(7)).await.unwrap();
    let pass_on = |from: &Queue, to: &Queue| {
        let to = to.clone();
        let forward = async move |change: Change| Ok(to.publish(&change).await.map(drop)?);
        from.consumer().store(sqlite.clone()).on_idempotent(forward)
    };
    let arrived = async || {
        while schema.numbers("SELECT number FROM changes").await.is_empty() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    let stages = async {
        tokio::try_join!(
            pass_on(&sqs, &rabbit).run_until(arrived()),
            pass_on(&rabbit, &kafka).run_until(arrived()),
            kafka.consumer().store(postgres).on_tx(insert).run_until(arrived()),
        )
    };
    timeout(PATIENCE, stages).await.expect("the task did not arrive").unwrap();
    assert_eq!(schema.numbers("SELECT number FROM changes").await, [7]);
    for site in sites {
        site.remove(&["changes"]).await;
    }
    schema.remove().await;
}
