//! The payload that every contender carries.

use serde::{Deserialize, Serialize};

use crate::trial::Load;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Job {
    pub id: u64,
    pub account: Option<u64>,
    padding: String,
}

impl Job {
    /// As JSON it has exactly `load.bytes` bytes.
    pub fn new(id: u64, load: &Load) -> Self {
        let account = load.keys.map(|keys| id % keys);
        let digits = |number: u64| number.max(1).ilog10() as usize + 1;
        let rest = r#"{"id":,"account":,"padding":""}"#.len() + digits(id) + account.map_or(4, digits);
        Self { id, account, padding: "x".repeat(load.bytes - rest) }
    }

    pub fn json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a job has only numbers and text")
    }
}

impl onceq::Task for Job {
    const KIND: &str = "job";
    const SCHEMA: &str = "1";

    fn effect_key(&self) -> String {
        format!("job-{}", self.id)
    }

    fn sequence_key(&self) -> Option<String> {
        self.account.map(|account| account.to_string())
    }
}
