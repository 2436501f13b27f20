//! What every librdkafka client needs: its errors in onceq's terms, a log without secrets, and a drop
//! that does not block.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;
use std::thread;

use onceq_core::{Error, ErrorKind};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub(crate) fn kind_of(code: Code) -> ErrorKind {
    use Code::*;
    match code {
        Authentication | SSL | SaslAuthenticationFailed | UnsupportedSASLMechanism => ErrorKind::Denied,
        TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed => ErrorKind::Denied,
        UnknownTopic | UnknownTopicId | UnknownPartition | UnknownTopicOrPartition => ErrorKind::NotFound,
        MessageSizeTooLarge | MessageBatchTooLarge => ErrorKind::TooLarge,
        InvalidTopic | InvalidGroupId | InvalidArgument | InvalidSessionTimeout => ErrorKind::Invalid,
        InvalidPartitions | InvalidReplicationFactor | InvalidConfig => ErrorKind::Invalid,
        InvalidRecord | InvalidTimestamp | PolicyViolation | TopicDeletionDisabled => ErrorKind::Refused,
        InconsistentGroupProtocol | GroupMaxSizeReached | OffsetMetadataTooLarge => ErrorKind::Refused,
        InvalidCommitOffsetSize | UnsupportedVersion | UnsupportedFeature => ErrorKind::Refused,
        _ => ErrorKind::Unavailable,
    }
}

/// `doing` completes "cannot …".
pub(crate) fn failed(doing: impl Display, code: Code) -> Error {
    Error::new(kind_of(code), format!("cannot {doing}")).caused_by(code)
}

pub(crate) fn code_of(error: &KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => *code,
        _ => error.rdkafka_error_code().unwrap_or(Code::Fail),
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the connection to Kafka was closed")
}

/// The values that must not appear in any text that comes from librdkafka.
#[derive(Clone)]
pub(crate) struct Secrets(pub(crate) Arc<[String]>);

impl Secrets {
    pub(crate) fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "***"))
    }

    /// Whatever matters also comes back as an error, so librdkafka's own account is only for debugging.
    pub(crate) fn log(&self, line: &str) {
        tracing::debug!(target: "librdkafka", "{}", self.hide(line));
    }
}

/// A client that is dropped on a thread of its own, because librdkafka joins its threads then.
pub(crate) struct Detached<T: Send + 'static>(Option<(T, TaskTrackerToken)>);

impl<T: Send> Detached<T> {
    pub(crate) fn new(client: T, threads: &TaskTracker) -> Self {
        Self(Some((client, threads.token())))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.as_ref().expect("only `drop` takes the client").0
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // If no thread can be had, the closure drops the client here.
        let _ = thread::Builder::new().name("onceq-kafka-end".into()).spawn(move || drop(client));
    }
}
