//! Turns the `report.json` on stdin into the page on choosing a broker. `scripts/choosing-a-broker` runs it.

use std::io::{Write, stdin, stdout};

use anyhow::Context;
use onceq_conformance::Report;

fn main() -> anyhow::Result<()> {
    let report: Report = serde_json::from_reader(stdin().lock()).context("stdin is not a report.json")?;
    Ok(stdout().write_all(report.guide().as_bytes())?)
}
