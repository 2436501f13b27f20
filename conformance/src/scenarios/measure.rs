//! What the reports chart. No figure can fail a cell, but a lost or an early message can.

use std::sync::Arc;
use std::time::Instant;

use onceq::{Process, Received as Call};
use parking_lot::Mutex;
use tokio::sync::mpsc::unbounded_channel;

use super::words::*;
use crate::worker::Errand;

pub(super) fn rows() -> Vec<Scenario> {
    vec![
        row("throughput", throughput, &[NoLoss])
            .does("Publish 3,000 small messages, and then drain them through an empty handler")
            .expects("each arrives; both rates are measured")
            .alone(),
        row("latency", latency, &[NoLoss])
            .does("Publish 50 messages, one at a time, to an idle consumer")
            .expects("each arrives; the time from publish to handler is measured")
            .alone(),
        row("redelivery-time", redelivery_time, &[Redelivery])
            .does("Kill a worker that has a 3 s lease, three times, with another standing by")
            .expects("its message starts again; the time is measured")
            .kills()
            .calm(),
        row("delay-accuracy", delay_accuracy, &[Delay])
            .does("Publish with delays from 0.25 s to 5 s")
            .expects("none is early; the lateness is measured")
            .calm(),
    ]
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// Runs `drive` beside a consumer with no wrapper in its way. `drive` is told when each handler ran.
async fn unwatched<T, F>(s: &Stage, drive: impl FnOnce(Arrivals) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let ((sender, arrivals), seen) = (unbounded_channel(), Arc::new(Mutex::new(Vec::new())));
    let handled = seen.clone();
    let consumer = s.queue.consumer().process(Process::default()).on(async move |call: Call<Errand>| {
        handled.lock().push(call.task.text);
        let _ = sender.send(Instant::now());
        Ok(())
    });
    let mut driven = None;
    consumer.run_until(async { driven = Some(drive(Arrivals(s.clone(), arrivals)).await) }).await?;
    seen.lock().iter().for_each(|id| s.mark(id, Effect));
    driven.context("the consumer ended early")?
}

struct Arrivals(Stage, tokio::sync::mpsc::UnboundedReceiver<Instant>);

impl Arrivals {
    async fn next(&mut self) -> Result<Instant> {
        self.0.soon("a handler to run", self.1.recv()).await?.context("the consumer has stopped")
    }
}

async fn throughput(s: Stage) -> Result<Kept> {
    let messages: Vec<_> = ids("m", 3000).iter().map(|id| errand(id)).collect();
    let (batch, began) = (messages.clone(), Instant::now());
    let results = s.queue.publish_all(batch).await;
    let published = 3000.0 / began.elapsed().as_secs_f64();
    messages.iter().zip(&results).for_each(|(message, result)| s.sent(message, result.as_ref().err()));
    results.into_iter().collect::<onceq::Result<Vec<_>>>()?;
    // The clock starts at the first arrival, so that joining a group does not count.
    let drained = unwatched(&s, async |mut arrivals| {
        let (first, mut last) = (arrivals.next().await?, Instant::now());
        for _ in 1..3000 {
            last = arrivals.next().await?;
        }
        Ok(2999.0 / last.duration_since(first).as_secs_f64().max(1e-6))
    });
    let drained = drained.await?;
    s.measure(|found| (found.publish_rate, found.drain_rate) = (Some(published), Some(drained)));
    native(format!("{published:.0} publishes and {drained:.0} deliveries a second"))
}

async fn latency(s: Stage) -> Result<Kept> {
    let stage = s.clone();
    let times = unwatched(&s, async move |mut arrivals| {
        let mut times = Vec::new();
        for id in ids("m", 60) {
            let asked = Instant::now();
            stage.publish([&id]).await?;
            times.push(milliseconds(arrivals.next().await? - asked));
        }
        // The first ones pay for connections and for joining.
        Ok(times.split_off(10))
    });
    let mut times = times.await?;
    s.measure(|found| found.latency_ms.clone_from(&times));
    times.sort_by(f64::total_cmp);
    native(format!("the median is {:.1} ms", times[times.len() / 2]))
}

async fn redelivery_time(s: Stage) -> Result<Kept> {
    let (mut holder, mut times) = (s.worker().await?, Vec::new());
    for id in ids("m", 3) {
        let _gate = s.hold(&id, Started);
        s.publish([&id]).await?;
        s.seen(&id, Held).await?;
        let heir = s.worker().await?;
        let died = s.now();
        s.kill(&std::mem::replace(&mut holder, heir)).await;
        // A rebalance can move the message before the kill, and then there is nothing to measure.
        times.extend(s.seen_nth(&id, Started, 2).await?.at.checked_sub(died).map(milliseconds));
        s.seen(&id, Acked).await?;
    }
    s.measure(|found| found.redelivery_ms.clone_from(&times));
    native(format!("it started again after {times:.0?} ms"))
}

async fn delay_accuracy(s: Stage) -> Result<Kept> {
    let worker = s.worker().await?;
    s.warm_up(&[&worker]).await?;
    let waits = [250, 500, 1000, 1500, 2000, 3000, 4000, 5000].map(async |delay| {
        let late = super::ledger::wait_out(&s, &format!("after-{delay}"), ms(delay)).await?;
        anyhow::Ok((delay as f64, milliseconds(late)))
    });
    let lateness = futures_util::future::try_join_all(waits).await?;
    s.note(format!(
        "the latest was {:.0} ms late",
        lateness.iter().map(|(_, late)| *late).fold(0.0, f64::max)
    ));
    s.measure(|found| found.delay_lateness_ms = lateness);
    s.by_waiting()
}
