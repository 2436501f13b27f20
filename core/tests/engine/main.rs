//! The engine through its public interface, on the memory broker and store and on virtual time.

mod handlers;
mod lifecycle;
mod sim;
mod support;
mod suspects;
mod tap;
mod urls;
mod waiting;
