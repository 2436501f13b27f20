//! Topology and operations through the public interface: the rules in memory, and a service that lives
//! through faults on the real servers.

mod declaring;
mod live;
mod operating;
mod reconciling;
mod routing;
mod support;
