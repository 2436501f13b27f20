//! The `onceq` command.
fn main() {}
