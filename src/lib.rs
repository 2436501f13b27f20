//! Task queues on RabbitMQ, Kafka and SQS under one contract: nothing lost, doubled or reordered.

mod connect;
#[cfg(feature = "testing")]
pub mod testing;

pub use connect::{connect, connect_backend, connect_store};
pub use onceq_core::*;
#[cfg(feature = "kafka")]
pub use onceq_kafka as kafka;
#[cfg(feature = "rabbit")]
pub use onceq_rabbit as rabbit;
#[cfg(feature = "postgres")]
pub use onceq_sql::Postgres;
#[cfg(feature = "sqlite")]
pub use onceq_sql::Sqlite;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use onceq_sql::sqlx;
#[cfg(feature = "sqs")]
pub use onceq_sqs as sqs;
