//! The engine through its public interface, on the memory broker and store and on virtual time.

mod codecs;
mod handlers;
mod lifecycle;
mod names;
mod publishing;
mod pull;
mod review;
mod sim;
mod support;
mod suspects;
mod tap;
mod urls;
mod waiting;
