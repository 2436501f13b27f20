//! What is particular to RabbitMQ, tested on a real server.

mod connect;
mod consume;
mod delay;
mod order;
mod publish;
mod support;
mod topology;
mod wire;
