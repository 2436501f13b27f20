//! The Kafka backend of onceq.
