//! Status, health, hooks, spans, trace context and metrics.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::future::pending;
use std::sync::Arc;

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use onceq::backend::Backend;
use onceq::memory::MemoryStore;
use onceq::topology::Entry;
use onceq::{
    Call, ErrorKind, Failure, Message, Process, Propagator, Pull, Reason, Received, Retry, Task, Tx,
};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Instrument, Span, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use crate::support::*;

const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[tokio::test(start_paused = true)]
async fn status_joins_the_broker_the_store_and_the_topology() {
    let bench = Bench::new();
    bench
        .apply([subscriber("billing").ordered(), subscriber("shipping"), Entry::internal("billing", "mail")])
        .await;
    for (number, key) in [(1, "a"), (2, "a"), (3, "b")] {
        bench.bus.publish(Order(number).to_message().unwrap().in_sequence(key, None)).await.unwrap();
    }
    let fail = async |Order(number)| {
        Err(if number == 1 { Failure::permanent("no") } else { Failure::temporary("later") })
    };
    let consumer = bench.bus.queue(BILLING).await.unwrap().consumer().store(bench.store.clone());
    consumer
        .retry(Retry::delays([900 * SECOND]))
        .on_external(fail)
        .run_until(sleep(60 * SECOND))
        .await
        .unwrap();
    let receiver = bench.bus.queue(SHIPPING).await.unwrap().receiver(Pull::default()).await.unwrap();
    let _held = receiver.receive().await.unwrap();
    bench.bus.ordered_queue("undeclared").await.unwrap();
    bench.store.enqueue(bench.bus.outbox_entry("nowhere", &Order(4)).unwrap());

    let status = bench.other_process().bus.status().store(bench.store.clone());
    let [billing, mail, nowhere, shipping, undeclared] = status.all().await.unwrap().try_into().unwrap();
    assert_eq!((billing.review, billing.behind, billing.delayed, billing.blocked_keys), (1, 1, 1, 2));
    assert_eq!(billing.oldest_review.map(|age| age.as_secs_f64().round()), Some(60.0));
    assert_eq!((shipping.ready + shipping.in_flight.unwrap(), shipping.consumers), (3, Some(1)));
    assert!(shipping.in_flight >= Some(1) && mail.queue == "internal:billing.mail");
    assert!(!nowhere.exists && nowhere.outbox == 1 && undeclared.ordered && undeclared.exists);
    assert_eq!(status.queue(BILLING).await.unwrap(), billing);
    assert_eq!(status.queue("misspelt").await.unwrap_err().kind(), ErrorKind::NotFound);

    let listed = bench.other_process().bus.status().all().await.unwrap();
    let names: Vec<_> = listed.iter().map(|queue| queue.queue.as_str()).collect();
    assert_eq!(names, [BILLING, "internal:billing.mail", SHIPPING, "undeclared"]);
}

#[tokio::test(start_paused = true)]
async fn health_gives_the_reason_and_recovers() {
    let bench = Bench::new();
    bench.apply([subscriber("billing")]).await;
    let queue = bench.bus.verify_only().queue(BILLING).await.unwrap();
    let consumer = queue.consumer().process(Process::default()).on(async |_: Order| Ok(()));
    let monitor = consumer.monitor();
    assert_eq!(monitor.health().to_string(), "billing.order.placed: not running");
    let _running = background(consumer.run_until(pending()));
    until("it is healthy", async || monitor.health().is_healthy()).await;
    bench.broker.delete(&address(BILLING)).await.unwrap();
    until("it tells why", async || monitor.health().to_string().contains("does not exist")).await;
    bench.apply([]).await;
    until("it is healthy again", async || monitor.health().is_healthy()).await;
}

#[tokio::test(start_paused = true)]
async fn hooks_wrap_each_call_and_hear_of_each_record_once() {
    static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());
    async fn around(call: Call<'_>) -> Result<(), Failure> {
        LOG.lock().push(format!("attempt {}", call.messages()[0].attempt));
        let result = call.run().await;
        LOG.lock().push(format!("failed: {}", result.is_err()));
        result
    }
    for stored in [false, true] {
        let bench = Bench::new();
        let queue = bench.bus.queue("orders").await.unwrap();
        let id = queue.publish(&Order(1)).await.unwrap();
        let (page, mut pages) = tokio::sync::mpsc::unbounded_channel();
        let consumer =
            queue.consumer().process(Process::default()).owner("billing@example.com").around(around);
        let consumer = consumer.retry(Retry::delays([SECOND]).max_attempts(2));
        let consumer = consumer.on_review(async move |record| page.send(record).unwrap());
        let consumer = consumer.on(async |_: Order| Err(Failure::temporary("no line")));
        if stored {
            consumer.store(bench.store).run_until_idle(SECOND).await.unwrap();
        } else {
            consumer.run_until_idle(SECOND).await.unwrap();
        }
        assert_eq!(
            std::mem::take(&mut *LOG.lock()),
            ["attempt 1", "failed: true", "attempt 2", "failed: true"]
        );
        let record = pages.try_recv().unwrap();
        assert_eq!((&record.message.id, record.reason, record.attempts), (&id, Reason::AttemptsExhausted, 2));
        assert_eq!(record.owner.as_deref(), Some("billing@example.com"));
        assert!(pages.try_recv().is_err());
    }
}

/// A tracer as small as can be. Each span has a context, which `link` can move to another trace.
#[derive(Clone, Debug, Default)]
struct Tracer(Arc<Mutex<Vec<Traced>>>);

#[derive(Clone, Debug, Default)]
struct Traced {
    name: &'static str,
    trace: String,
    /// An index into the tracer.
    parent: Option<usize>,
    fields: BTreeMap<&'static str, String>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Tracer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let (span, mut spans) = (context.span(id).unwrap(), self.0.lock());
        let parent = span.parent().and_then(|parent| parent.extensions().get::<usize>().copied());
        let trace = parent.map_or(format!("{:032x}", spans.len() + 1), |parent| spans[parent].trace.clone());
        let mut traced = Traced { name: span.name(), trace, parent, ..Traced::default() };
        attributes.record(&mut |field: &Field, value: &dyn Debug| {
            traced.fields.insert(field.name(), format!("{value:?}").replace('"', ""));
        });
        span.extensions_mut().insert(spans.len());
        spans.push(traced);
    }
}

fn index(span: &Span) -> usize {
    let find = |(id, dispatch): (&Id, &tracing::Dispatch)| {
        dispatch.downcast_ref::<Registry>()?.span(id)?.extensions().get::<usize>().copied()
    };
    span.with_subscriber(find).flatten().unwrap()
}

impl Propagator for Tracer {
    fn inject(&self, span: &Span, message: &mut Message) {
        let index = index(span);
        message.traceparent = Some(format!("00-{}-{index:016x}-01", self.0.lock()[index].trace));
    }

    fn link(&self, span: &Span, message: &Message) {
        let parts: Vec<_> = message.traceparent.as_ref().unwrap().split('-').collect();
        let traced = &mut self.0.lock()[index(span)];
        (traced.trace, traced.parent) = (parts[1].into(), usize::from_str_radix(parts[2], 16).ok());
    }
}

/// Fails an order once, follows it up through the outbox, and returns the follow-up.
async fn through_retry_and_outbox(bench: &Bench, order: Message) -> Message {
    bench.apply([subscriber("billing"), Entry::subscription("books", "billed")]).await;
    bench.bus.publish(order).instrument(tracing::info_span!("request")).await.unwrap();
    let handler = async |order: Received<Order>, tx: &mut Tx<MemoryStore>| {
        tx.publish_by_kind(Message::json("billed", "1", "1", "{}")).await?;
        if order.attempt == 1 { Err(Failure::temporary("later")) } else { Ok(()) }
    };
    let consumer = bench.bus.queue(BILLING).await.unwrap().consumer().process(Process::default());
    let consumer = consumer.store(bench.store.clone()).retry(Retry::delays([SECOND])).on_tx(handler);
    consumer.run_until_idle(SECOND).await.unwrap();
    let receiver = bench.bus.queue("books.billed").await.unwrap().receiver(Pull::default()).await.unwrap();
    receiver.receive().await.unwrap().message().clone()
}

/// It alone sets a subscriber. A second keeps `tracing` from caching, for a span that another test's
/// thread meets first, that nobody listens.
#[tokio::test(start_paused = true)]
async fn one_trace_runs_from_the_publisher_through_retry_and_the_outbox() {
    let (bench, tracer, _second) =
        (Bench::new(), Tracer::default(), tracing::Dispatch::new(Registry::default()));
    let _subscriber = tracing::subscriber::set_default(Registry::default().with(tracer.clone()));
    bench.bus.propagate(tracer.clone()).unwrap();
    let follow_up = through_retry_and_outbox(&bench, Order(1).to_message().unwrap().with_id("first")).await;

    let spans = tracer.0.lock().clone();
    let [_, trace, last, _] = follow_up.traceparent.as_ref().unwrap().split('-').collect::<Vec<_>>()[..]
    else {
        panic!("{follow_up:?}")
    };
    let line = std::iter::successors(usize::from_str_radix(last, 16).ok(), |&index| spans[index].parent);
    let line: Vec<_> = line.map(|index| &spans[index]).collect();
    assert_eq!(
        line.iter().map(|span| span.name).collect::<Vec<_>>(),
        ["create", "process", "create", "request"]
    );
    assert!(line.iter().all(|span| span.trace == trace));
    assert_eq!(spans.iter().filter(|span| span.name == "process" && span.trace == trace).count(), 2);
    for (field, value) in [
        ("otel.kind", "consumer"),
        ("messaging.system", "memory"),
        ("messaging.destination.name", BILLING),
        ("messaging.message.id", "first"),
        ("onceq.attempt", "2"),
    ] {
        assert_eq!(line[1].fields[field], value);
    }
    assert_eq!(spans.iter().filter(|span| span.name == "send").count(), 2);
}

#[tokio::test(start_paused = true)]
async fn with_no_tracer_the_context_is_still_passed_on() {
    let mut order = Order(1).to_message().unwrap();
    (order.traceparent, order.tracestate) = (Some(PARENT.into()), Some("vendor=1".into()));
    order.correlation_id = Some("request-7".into());
    let follow_up = through_retry_and_outbox(&Bench::new(), order.clone()).await;
    assert_eq!(
        (follow_up.traceparent, follow_up.tracestate, follow_up.correlation_id),
        (order.traceparent, order.tracestate, order.correlation_id)
    );
}

#[tokio::test(start_paused = true)]
async fn metrics_follow_the_conventions_and_no_label_varies_by_message() {
    let recorder = DebuggingRecorder::new();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let bench = Bench::new();
    let queue = bench.bus.queue("orders").await.unwrap();
    for number in [1, 1, 2, 3] {
        queue.publish(&Order(number)).await.unwrap();
    }
    let handler = async |order: Received<Order>| match (order.task.0, order.attempt) {
        (2, 1) => Err(Failure::temporary("later")),
        (3, _) => Err(Failure::permanent("never")),
        _ => Ok(()),
    };
    let consumer = queue.consumer().process(Process::default()).concurrency(1).store(bench.store.clone());
    consumer.retry(Retry::delays([SECOND])).on_external(handler).run_until_idle(SECOND).await.unwrap();
    bench.broker.delete(queue.address()).await.unwrap();
    queue.publish(&Order(4)).await.unwrap_err();

    let mut seen = Vec::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels: Vec<_> =
            key.key().labels().map(|label| format!("{}={}", label.key(), label.value())).collect();
        assert_eq!(labels[..2], ["messaging.system=memory", "messaging.destination.name=orders"]);
        let count = match value {
            DebugValue::Counter(count) => count,
            DebugValue::Histogram(samples) => samples.len() as u64,
            DebugValue::Gauge(_) => panic!("{key:?} is a gauge"),
        };
        seen.extend((count > 0).then(|| format!("{} {} {count}", key.key().name(), labels[2..].join(" "))));
    }
    seen.sort();
    assert_eq!(
        seen,
        [
            "messaging.client.consumed.messages messaging.operation.name=receive 5",
            "messaging.client.operation.duration messaging.operation.name=send 5",
            "messaging.client.sent.messages messaging.operation.name=send 4",
            "messaging.client.sent.messages messaging.operation.name=send error.type=_OTHER 1",
            "messaging.process.duration messaging.operation.name=process 4",
            "onceq.outcomes onceq.outcome=applied 2",
            "onceq.outcomes onceq.outcome=duplicate-new-id 1",
            "onceq.outcomes onceq.outcome=retry 1",
            "onceq.outcomes onceq.outcome=review 1",
        ]
    );
}
