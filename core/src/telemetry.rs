//! Spans, trace context and metrics, named by OpenTelemetry's messaging conventions. No label varies by
//! message.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use metrics::{Counter, Histogram, Label, counter, histogram};
use tracing::Span;

use crate::{Bus, Message, Queue, Received, Result};

/// Joins onceq's spans to your tracer, such as an OpenTelemetry layer. Give it to [`Bus::propagate`].
pub trait Propagator: Debug + Send + Sync + 'static {
    /// Writes the context of `span` into the `traceparent` and `tracestate` of a new message that has none.
    fn inject(&self, span: &Span, message: &mut Message);

    /// Makes the context of `message` the parent of `span`, or a link. It is called before the handler's
    /// span is entered, for each of its messages that has a `traceparent`.
    fn link(&self, span: &Span, message: &Message);
}

tokio::task_local! {
    /// The message whose handler is running.
    pub(crate) static HANDLING: Option<Arc<Message>>;
}

/// Gives a new message its trace context: its own, else the tracer's, else that of the message whose
/// handler publishes it. It takes that one's correlation id too.
pub(crate) fn stamp(bus: &Bus, message: &mut Message) {
    if let Some(propagator) = bus.propagator().filter(|_| message.traceparent.is_none()) {
        let span = tracing::info_span!(
            "create",
            otel.kind = "producer",
            messaging.system = system(bus.capabilities().broker),
            messaging.operation.name = "create",
            messaging.message.id = message.id,
            onceq.kind = message.kind,
        );
        propagator.inject(&span, message);
    }
    let _ = HANDLING.try_with(|cause| {
        let Some(cause) = cause else { return };
        if message.traceparent.is_none() {
            message.traceparent.clone_from(&cause.traceparent);
            message.tracestate.clone_from(&cause.tracestate);
        }
        message.correlation_id = message.correlation_id.take().or_else(|| cause.correlation_id.clone());
    });
}

/// The message that a call's follow-ups inherit from, if it has anything to pass on.
pub(crate) fn cause(messages: &[Received]) -> Option<Arc<Message>> {
    let [Received { message, .. }] = messages else { return None };
    (message.traceparent.is_some() || message.correlation_id.is_some()).then(|| message.clone())
}

/// A batch gathers the messages of many callers, so it belongs to none of their traces.
pub(crate) fn send_span(broker: &str, queue: &str, messages: usize) -> Span {
    tracing::debug_span!(
        parent: None,
        "send",
        otel.kind = "client",
        messaging.system = system(broker),
        messaging.operation.name = "send",
        messaging.destination.name = queue,
        messaging.batch.message_count = messages,
    )
}

pub(crate) fn process_span(queue: &Queue, messages: &[Received]) -> Span {
    let single = messages.first().filter(|_| messages.len() == 1);
    let span = tracing::info_span!(
        "process",
        otel.kind = "consumer",
        messaging.system = system(queue.bus().capabilities().broker),
        messaging.operation.name = "process",
        messaging.destination.name = queue.name(),
        messaging.batch.message_count = single.is_none().then_some(messages.len()),
        messaging.message.id = single.map(|received| received.message.id.as_str()),
        traceparent = single.and_then(|received| received.message.traceparent.as_deref()),
        onceq.attempt = single.map(|received| received.attempt),
    );
    if let Some(propagator) = queue.bus().propagator() {
        let traced = messages.iter().filter(|received| received.message.traceparent.is_some());
        traced.for_each(|received| propagator.link(&span, &received.message));
    }
    span
}

fn system(broker: &str) -> &str {
    match broker {
        "rabbit" | "rabbit-classic" => "rabbitmq",
        "sqs" => "aws_sqs",
        other => other,
    }
}

fn labels(broker: &'static str, queue: &str, more: &[(&'static str, &'static str)]) -> Vec<Label> {
    let place = [
        Label::new("messaging.system", system(broker)),
        Label::new("messaging.destination.name", queue.to_owned()),
    ];
    place.into_iter().chain(more.iter().map(Label::from)).collect()
}

#[derive(Debug)]
pub(crate) struct PublishMeters {
    sent: Counter,
    failed: Counter,
    duration: Histogram,
}

impl PublishMeters {
    pub(crate) fn new(broker: &'static str, queue: &str) -> Self {
        let send = ("messaging.operation.name", "send");
        let sent = |more: &[_]| counter!("messaging.client.sent.messages", labels(broker, queue, more));
        let duration = histogram!("messaging.client.operation.duration", labels(broker, queue, &[send]));
        Self { sent: sent(&[send]), failed: sent(&[send, ("error.type", "_OTHER")]), duration }
    }

    pub(crate) fn sent(&self, results: &[Result<()>], took: Duration) {
        let failed = results.iter().filter(|result| result.is_err()).count();
        self.sent.increment((results.len() - failed) as u64);
        self.failed.increment(failed as u64);
        self.duration.record(took);
    }
}

#[derive(Debug)]
pub(crate) struct ConsumeMeters {
    pub(crate) consumed: Counter,
    pub(crate) duration: Histogram,
    pub(crate) outcomes: Vec<Counter>,
}

impl ConsumeMeters {
    pub(crate) fn new(broker: &'static str, queue: &str, outcomes: &[&'static str]) -> Self {
        let operation = |name| labels(broker, queue, &[("messaging.operation.name", name)]);
        let outcome =
            |name: &_| counter!("onceq.outcomes", labels(broker, queue, &[("onceq.outcome", *name)]));
        Self {
            consumed: counter!("messaging.client.consumed.messages", operation("receive")),
            duration: histogram!("messaging.process.duration", operation("process")),
            outcomes: outcomes.iter().map(outcome).collect(),
        }
    }
}
