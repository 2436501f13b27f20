//! An axum service. `POST /orders/7` saves an order and its task in one transaction, through the outbox, and
//! a consumer in the same process invoices it. It also has `/health` and `/metrics`, and stops on SIGTERM.
//! It reads `ONCEQ_BROKER`, `ONCEQ_STORE` and `PORT`.

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use metrics_exporter_prometheus::PrometheusBuilder;
use onceq::{BoxError, Failure, Monitor, Postgres, Queue, Task, Tx, sqlx};
use std::{env, time::Duration};
use tokio::net::TcpListener;

#[derive(serde::Serialize, serde::Deserialize)]
struct Invoice {
    order: i64,
}

impl Task for Invoice {
    const KIND: &str = "order.invoice";
    const SCHEMA: &str = "1";
    fn effect_key(&self) -> String {
        format!("order-{}:invoice", self.order)
    }
}

#[derive(Clone)]
struct App {
    store: Postgres,
    invoices: Queue,
    monitor: Monitor,
}

/// The order is accepted even while the broker is away: its task waits in the outbox.
async fn save(app: &App, order: i64) -> Result<(), BoxError> {
    let mut tx = app.store.pool().begin().await?;
    sqlx::query("INSERT INTO orders VALUES ($1) ON CONFLICT DO NOTHING")
        .bind(order)
        .execute(&mut *tx)
        .await?;
    app.store.enqueue(&mut tx, app.invoices.outbox_entry(&Invoice { order })?).await?;
    Ok(tx.commit().await?)
}

async fn place_order(State(app): State<App>, Path(order): Path<i64>) -> StatusCode {
    let saved = save(&app, order).await.inspect_err(|error| tracing::error!(order, %error, "cannot save"));
    saved.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::ACCEPTED)
}

async fn health(State(app): State<App>) -> (StatusCode, String) {
    let health = app.monitor.health();
    (if health.is_healthy() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, health.to_string())
}

async fn invoice(task: Invoice, tx: &mut Tx<Postgres>) -> Result<(), Failure> {
    sqlx::query("INSERT INTO invoices VALUES ($1)").bind(task.order).execute(tx.connection()).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_env_filter("info,lapin=off").with_writer(std::io::stderr).init();
    // Before any queue is opened: that is when its metrics are registered.
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });

    let store = Postgres::connect(&env::var("ONCEQ_STORE")?).await?;
    let tables = "CREATE TABLE IF NOT EXISTS orders (id int8 PRIMARY KEY);
                  CREATE TABLE IF NOT EXISTS invoices (order_id int8)";
    sqlx::raw_sql(tables).execute(store.pool()).await?;
    let bus = onceq::connect(&env::var("ONCEQ_BROKER")?).await?;
    let invoices = bus.queue("billing.invoices").await?;
    // A consumer with a transactional handler also relays the outbox. Without one, run a `Relay`.
    let consumer = invoices.consumer().store(store.clone()).on_tx(invoice);

    let routes = Router::new()
        .route("/orders/{order}", post(place_order))
        .route("/health", get(health))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(App { store, invoices, monitor: consumer.monitor() });
    let listener =
        TcpListener::bind(("127.0.0.1", env::var("PORT").unwrap_or("3000".into()).parse()?)).await?;
    println!("listening on http://{}", listener.local_addr()?);

    // Requests drain first, and then the consumer.
    let server = axum::serve(listener, routes).with_graceful_shutdown(onceq::shutdown_signal());
    let stats = consumer.run_until(async { server.await.expect("axum's server never fails") }).await?;
    bus.close().await;
    println!("stopped: {} applied, {} suppressed", stats.applied, stats.duplicates);
    Ok(())
}
