//! Spans, trace context and metrics, named by OpenTelemetry's messaging conventions. No label varies by
//! message.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Counter, Histogram, Label, counter, histogram};
use tracing::Span;

use crate::{Message, Received, Result};

tokio::task_local! {
    /// The message whose handler is running.
    pub(crate) static HANDLING: Option<Arc<Message>>;
}

/// A message that a handler publishes continues the trace and the correlation of the one it handles.
pub(crate) fn inherit(message: &mut Message) {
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

pub(crate) fn process_span(broker: &str, queue: &str, messages: &[Received]) -> Span {
    let single = messages.first().filter(|_| messages.len() == 1);
    tracing::info_span!(
        "process",
        otel.kind = "consumer",
        messaging.system = system(broker),
        messaging.destination.name = queue,
        messaging.batch.message_count = single.is_none().then_some(messages.len()),
        messaging.message.id = single.map(|received| received.message.id.as_str()),
        traceparent = single.and_then(|received| received.message.traceparent.as_deref()),
        onceq.attempt = single.map(|received| received.attempt),
    )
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
