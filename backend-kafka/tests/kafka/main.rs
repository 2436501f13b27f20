//! What is particular to Kafka, against a real broker.

mod acks;
mod connect;
mod groups;
mod parts;
mod publish;
mod rig;
mod topology;
