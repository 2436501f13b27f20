//! What a new user meets: other producers' messages, the test kit and the examples.

mod adapters;
mod cloudevents;
mod examples;
mod interop;
mod kit;
mod support;
mod together;
