//! Runs the real program against the real servers.

mod conformance;
mod flows;
mod publish;
mod review;
mod support;
mod topology;
mod usage;
mod work;
