//! Runs the real program against the real servers.

mod support;
mod usage;
