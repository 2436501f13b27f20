//! Runs each example as a program, and checks what it prints and leaves behind.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Cargo builds the examples beside the tests, unless it is told to build only one test.
fn example(name: &str) -> Command {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "{} is not built: run scripts/test", path.display());
    let mut command = Command::new(path);
    command.env_remove("ONCEQ_BROKER").env_remove("ONCEQ_STORE");
    command
}

on_each!(reminder: memory, rabbit, kafka, sqs);
async fn reminder(broker: &str) {
    let (site, schema) = (Site::on(broker), Schema::new().await);
    let lines =
        lines_of(example("reminder").env("ONCEQ_BROKER", &site.url).env("ONCEQ_STORE", &schema.url)).await;
    assert_eq!(lines, ["1 applied, 1 suppressed"]);
    assert_eq!(schema.numbers("SELECT invoice FROM reminders").await, [417]);
    tokio::join!(site.remove(&["billing.reminders"]), schema.remove());
}

on_each!(swap_brokers: rabbit, kafka, sqs);
async fn swap_brokers(broker: &str) {
    let site = Site::on(broker);
    let lines = lines_of(example("swap_brokers").env("ONCEQ_BROKER", &site.url)).await;
    assert_eq!(lines, [&format!("on {broker}"), "resized cat.png"]);
    site.remove(&["images"]).await;
}

#[tokio::test]
async fn accounts() {
    let expected = [
        r#"balances: [("north", 100), ("south", 50)]"#,
        "in review: north:change-2: north would be overdrawn by 200",
        r#"balances: [("north", 75), ("south", 50)]"#,
    ];
    assert_eq!(lines_of(&mut example("accounts")).await, expected);
}

#[tokio::test]
async fn mail() {
    let mut lines = lines_of(&mut example("mail")).await;
    lines[..3].sort();
    let expected = [
        "sent to busy@example.com at attempt 2",
        "sent to new@example.com at attempt 1",
        "sent to slow@example.com at attempt 1",
        "2 applied, 1 suppressed, 1 retried",
        "in review: welcome:slow@example.com: outcome-unknown",
        "1 marked as sent",
    ];
    assert_eq!(lines, expected);
}

#[tokio::test]
async fn bus() {
    let lines = lines_of(&mut example("bus")).await;
    let count = |text: &str| lines.iter().filter(|line| line.contains(text)).count();
    for order in 1..=3 {
        let (packed, mailed) = (format!("packing order {order}"), format!("receipt for order {order}"));
        assert_eq!((count(&packed), count(&mailed)), (1, 1), "{lines:#?}");
    }
    assert_eq!((count("settle some first"), count("is internal")), (1, 1), "{lines:#?}");
}

#[tokio::test]
async fn service() {
    let (site, schema) = (Site::on("rabbit"), Schema::new().await);
    let mut command = example("service");
    command.envs([("ONCEQ_BROKER", &*site.url), ("ONCEQ_STORE", &schema.url), ("PORT", "0")]);
    let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let session = async {
        let banner = lines.next_line().await.unwrap().unwrap();
        let base = banner.strip_prefix("listening on ").unwrap();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let wait_for = async |path: &str, wanted: &dyn Fn(&str) -> bool| loop {
            let response = client.get(format!("{base}{path}")).send().await.unwrap();
            if response.status() == 200 && response.text().await.unwrap().lines().any(wanted) {
                return;
            }
            sleep(Duration::from_millis(50)).await;
        };
        wait_for("/health", &|line| line == "healthy").await;
        for order in [7, 8, 7] {
            assert_eq!(client.post(format!("{base}/orders/{order}")).send().await.unwrap().status(), 202);
        }
        for count in [r#""applied"} 2"#, r#""duplicate-new-id"} 1"#] {
            wait_for("/metrics", &|line| line.starts_with("onceq_outcomes") && line.ends_with(count)).await;
        }
        kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "stopped: 2 applied, 1 suppressed");
        assert!(child.wait().await.unwrap().success());
    };
    timeout(PATIENCE, session).await.expect("the service did not get through its steps");
    assert_eq!(schema.numbers("SELECT order_id FROM invoices ORDER BY 1").await, [7, 8]);
    tokio::join!(site.remove(&["billing.invoices"]), schema.remove());
}
