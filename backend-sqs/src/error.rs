//! Sorts the SDK's failures and SQS's error codes into onceq's kinds.

use std::{fmt, iter};

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_sqs::error::{BuildError, ProvideErrorMetadata, SdkError};
use aws_sdk_sqs::types::BatchResultErrorEntry;
use onceq_core::{Error, ErrorKind};

/// AWS's text for these can quote the signed request with its session token, so it is left out.
const BAD_CREDENTIALS: &[&str] = &[
    "ExpiredToken",
    "ExpiredTokenException",
    "IncompleteSignature",
    "IncompleteSignatureException",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidSignatureException",
    "MissingAuthenticationToken",
    "MissingAuthenticationTokenException",
    "RequestExpired",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
];

/// An error that SQS itself sent.
#[derive(Debug)]
struct Reply {
    code: String,
    text: String,
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.code)?;
        if self.text.is_empty() { Ok(()) } else { write!(f, " ({})", self.text) }
    }
}

impl std::error::Error for Reply {}

/// SQS's code for `error`, or nothing if SQS did not answer.
pub(crate) fn code(error: &Error) -> &str {
    error.cause().and_then(|cause| cause.downcast_ref::<Reply>()).map_or("", |reply| short(&reply.code))
}

/// Codes come as `AWS.SimpleQueueService.X`, as `com.amazonaws.sqs#X` or bare.
fn short(code: &str) -> &str {
    code.rsplit(['.', '#']).next().unwrap_or(code)
}

/// The first error of type `T` among `error` and its sources.
pub(crate) fn find_cause<'a, T: std::error::Error + 'static>(
    error: &'a (dyn std::error::Error + 'static),
) -> Option<&'a T> {
    iter::successors(Some(error), |error| error.source()).find_map(|error| error.downcast_ref())
}

pub(crate) fn from_sdk<E>(error: SdkError<E>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    if let Some(status) = error.raw_response().map(|response| response.status().as_u16()) {
        return match error.code() {
            Some(code) => from_reply(code, error.message().unwrap_or_default(), status),
            None => from_reply(&format!("HTTP {status}"), "the reply is not one of SQS's", status),
        };
    }
    let (kind, what) = match (&error, find_cause(&error)) {
        (_, Some(CredentialsError::CredentialsNotLoaded(_) | CredentialsError::InvalidConfiguration(_))) => {
            (ErrorKind::Denied, "found no usable AWS credentials")
        }
        (SdkError::ConstructionFailure(_), _) => (ErrorKind::Invalid, "cannot build the request"),
        _ => (ErrorKind::Unavailable, "cannot reach SQS"),
    };
    Error::new(kind, what).caused_by(error)
}

pub(crate) fn from_builder(cause: BuildError) -> Error {
    Error::invalid("cannot build the request").caused_by(cause)
}

pub(crate) fn from_entry(entry: &BatchResultErrorEntry) -> Error {
    from_reply(
        entry.code(),
        entry.message().unwrap_or_default(),
        if entry.sender_fault() { 400 } else { 500 },
    )
}

fn from_reply(code: &str, mut text: &str, status: u16) -> Error {
    let (kind, what) = match short(code) {
        "NonExistentQueue" | "QueueDoesNotExist" => (ErrorKind::NotFound, "the queue does not exist"),
        code if BAD_CREDENTIALS.contains(&code) => {
            text = "";
            (ErrorKind::Denied, "SQS refused the credentials; check the key, the secret and the clock")
        }
        code if code.contains("Throttl") || code == "OverLimit" || status == 429 => {
            (ErrorKind::Unavailable, "SQS is over a quota")
        }
        code if code.contains("AccessDenied") || matches!(status, 401 | 403) => {
            (ErrorKind::Denied, "the credentials lack a permission")
        }
        code if code == "BatchRequestTooLong" || text.contains("must be shorter than") || status == 413 => {
            (ErrorKind::TooLarge, "the message is larger than the queue takes")
        }
        _ if (400..500).contains(&status) && status != 408 => (ErrorKind::Refused, "SQS refused"),
        _ => (ErrorKind::Unavailable, "SQS failed"),
    };
    let printable = |text: &str| text.replace(char::is_control, " ");
    Error::new(kind, what).caused_by(Reply { code: printable(code), text: printable(text) })
}

#[cfg(test)]
mod tests {
    use aws_sdk_sqs::error::ConnectorError;
    use aws_sdk_sqs::operation::get_queue_url::GetQueueUrlError;

    use super::*;

    #[test]
    fn codes_are_sorted_in_each_spelling() {
        for (code, text, status, kind) in [
            ("AWS.SimpleQueueService.NonExistentQueue", "", 400, ErrorKind::NotFound),
            ("com.amazonaws.sqs#QueueDoesNotExist", "", 400, ErrorKind::NotFound),
            ("KMS.NotFoundException", "", 400, ErrorKind::Refused),
            ("KMS.AccessDeniedException", "", 400, ErrorKind::Denied),
            ("KMS.ThrottlingException", "", 400, ErrorKind::Unavailable),
            ("RequestThrottled", "", 403, ErrorKind::Unavailable),
            ("OverLimit", "", 403, ErrorKind::Unavailable),
            ("InvalidParameterValue", "Message must be shorter than 1024 bytes.", 400, ErrorKind::TooLarge),
            ("InternalError", "", 500, ErrorKind::Unavailable),
            ("HTTP 200", "", 200, ErrorKind::Unavailable),
        ] {
            assert_eq!(from_reply(code, text, status).kind(), kind, "{code}");
        }
    }

    #[test]
    fn absent_credentials_are_denied_and_a_failing_source_is_an_outage() {
        let kind = |cause: CredentialsError| {
            let failure = ConnectorError::other(cause.into(), None);
            from_sdk(SdkError::<GetQueueUrlError>::dispatch_failure(failure)).kind()
        };
        assert_eq!(kind(CredentialsError::not_loaded("no provider")), ErrorKind::Denied);
        assert_eq!(kind(CredentialsError::provider_error("timed out")), ErrorKind::Unavailable);
    }
}
