//! Declares who receives what, and keeps the broker that way.
//!
//! A [`Topology`] is a list of [entries](Entry), from code, a TOML file or a store's
//! [catalogue](crate::store::Catalog). A [`Reconciler`] makes their queues and then opens their routes,
//! along which [`Bus::publish`](crate::Bus::publish) sends a message to every subscriber of its kind.

mod event;
mod fan_out;
mod file;
mod model;
mod reconciler;
mod routes;
mod rule;
mod state;

pub use event::{Change, Event};
pub use model::{Entry, Topology, canary};
pub use reconciler::Reconciler;
pub use routes::ROUTE_TTL;
pub(crate) use routes::{Routes, Table};
