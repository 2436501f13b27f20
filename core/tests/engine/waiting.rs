//! A message that waits holds up no other, and waits no longer than it must.

use onceq_core::memory::MemoryStore;
use onceq_core::{Failure, Task, Tx};
use tokio::time::sleep;

use crate::support::{Bench, Change, QUIET};

async fn apply(change: Change, tx: &mut Tx<MemoryStore>) -> Result<(), Failure> {
    tx.connection().write(change.effect_key());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn one_locked_message_does_not_keep_others_from_being_recorded() {
    let bench = Bench::new(false).await;
    bench.publish(&[("a", 1), ("b", 1), ("c", 1)]).await;
    bench.crash_twice().await;
    let _frozen = bench.lock("b1").await;
    bench.stored().on_tx(apply).run_until(sleep(30 * QUIET)).await.unwrap();
    assert_eq!(bench.store.effects(), ["a1", "c1"]);
}
