//! onceq beside itself, as the job grows or turns awkward.

use std::time::Duration;

use super::cost::MILLION;
use super::table::{Consume, GROUPED, LEDGER, bulk};
use super::{Role, Workload};
use crate::trial::Broker::{Kafka, Rabbit};
use crate::trial::{Handler, Load};

const WAIT: Duration = Duration::from_millis(20);

pub fn all() -> Vec<Workload> {
    let grown = |name, broker, load, base| {
        let workload = Workload::new(name, &Consume, broker, load).target("ratio 0.8");
        workload.with(Role::Other, "onceq-baseline", |trial| trial.load = base)
    };
    let backlog = |broker, load: Load| {
        grown("growth-backlog", broker, load, Load::new(Handler::Empty, load.messages / 10)).once()
    };
    // A window that waited for the slow one would pass only about 50,000 messages a second.
    let straggler = |broker| {
        grown("growth-straggler", broker, Load { slow: Some((1000, WAIT)), ..bulk(broker) }, bulk(broker))
    };
    let keys = |keys| Load { keys: Some(keys), ..Load::new(Handler::Grouped, 100_000) };
    // What is bound by the store runs on one broker.
    let grouped = |name, load: Load| {
        (Workload::new(name, &Consume, Rabbit, load).target("ratio above 1")).with(
            Role::Other,
            "onceq-ungrouped",
            |trial| trial.load.handler = Handler::Tx,
        )
    };
    // The delay is short, so that the last retry's wait is no large part of the run.
    let failing =
        |failing, fails_late| Load { failing, fails_late, retry: WAIT, messages: 12_000, ..GROUPED };
    vec![
        backlog(Rabbit, MILLION),
        backlog(Kafka, Load { messages: 3_000_000, hold: Duration::ZERO, ..MILLION }),
        straggler(Rabbit),
        straggler(Kafka),
        grown("growth-keys", Rabbit, keys(100_000), keys(10_000)).once(),
        grown("growth-ledger", Rabbit, Load { ledger_rows: 5_000_000, ..LEDGER }, LEDGER).once(),
        grouped("growth-failing-1", failing(1, false)),
        grouped("growth-failing-10", failing(10, false)),
        grouped("growth-rollback-1", failing(1, true)).once(),
        grouped("growth-rollback-10", failing(10, true)).once(),
        grouped("growth-slow-handler", Load { slow: Some((1, WAIT)), messages: 2400, ..GROUPED }).once(),
    ]
}
