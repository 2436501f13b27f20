//! The RabbitMQ backend of onceq.
