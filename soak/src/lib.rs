//! The task that the soak tests publish and their worker applies.

use onceq::Task;
use serde::{Deserialize, Serialize};

/// The queue's name, in each test's own namespace.
pub const QUEUE: &str = "changes";

/// One change to an account.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// Whose it is.
    pub account: i32,
    /// Its place among the account's changes, from 1.
    pub number: i32,
    /// Whether its first attempt fails.
    pub fails_once: bool,
}

impl Task for Change {
    const KIND: &str = "account.change";
    const SCHEMA: &str = "1";

    fn effect_key(&self) -> String {
        format!("{}/{}", self.account, self.number)
    }

    fn sequence_key(&self) -> Option<String> {
        Some(self.account.to_string())
    }

    /// Odd accounts carry no numbers, so that only arrival order keeps them right.
    fn sequence(&self) -> Option<u64> {
        (self.account % 2 == 0).then_some(self.number as u64)
    }
}
