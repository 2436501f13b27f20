//! How a consumer starts and stops.

use std::sync::Arc;

use tokio::time::sleep;

use crate::support::{Bench, Change, QUIET};
use crate::tap::Tap;

#[tokio::test(start_paused = true)]
#[should_panic = "a bug in the backend"]
async fn a_panic_in_the_intake_is_no_silent_stall() {
    let bench = Bench::on(Arc::new(Tap { panics_on_subscribe: true, ..Tap::default() }), false).await;
    let _ = bench.plain().on(async |_: Change| Ok(())).run_until(sleep(QUIET)).await;
}
