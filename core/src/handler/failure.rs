//! How a handler says that it failed, and whether trying again may help.

use std::fmt;

use crate::error::describe;
use crate::{BoxError, Reason};

/// A handler's error. `?` turns any error into one that goes to review; only
/// [`temporary`](Classify::temporary) earns a retry.
pub struct Failure {
    /// Why it goes to review, unless it is retried.
    pub(crate) reason: Reason,
    /// Whether it is the worker's trouble and not the message's, and so costs no attempt.
    pub(crate) is_outage: bool,
    cause: BoxError,
}

impl Failure {
    /// Nothing happened, and a later attempt may work.
    pub fn temporary(cause: impl Into<BoxError>) -> Self {
        Self::because(Reason::AttemptsExhausted, cause)
    }

    /// Nothing happened, because this worker cannot handle any message now. The message comes again in
    /// a second at no cost of an attempt, however often this is returned.
    pub fn outage(cause: impl Into<BoxError>) -> Self {
        Self { is_outage: true, ..Self::temporary(cause) }
    }

    /// The message needs a person. `?` gives the same.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self::because(Reason::Failed, cause)
    }

    /// The effect may or may not have happened, as after a time-out. It goes to review, unless the
    /// handler is idempotent: then it is retried.
    pub fn unknown(cause: impl Into<BoxError>) -> Self {
        Self::because(Reason::OutcomeUnknown, cause)
    }

    /// Whether it was named temporary.
    pub fn is_temporary(&self) -> bool {
        self.reason == Reason::AttemptsExhausted
    }

    /// The error inside.
    pub fn cause(&self) -> &(dyn std::error::Error + 'static) {
        &*self.cause
    }

    pub(crate) fn because(reason: Reason, cause: impl Into<BoxError>) -> Self {
        Self { reason, is_outage: false, cause: cause.into() }
    }

    pub(crate) fn from_panic(panic: &(dyn std::any::Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Self::because(Reason::Panicked, text.unwrap_or("the handler panicked"))
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self::permanent(cause)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(self.cause()))
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure").field("reason", &self.reason).field("cause", &self.cause).finish()
    }
}

/// Names the class of an error where it arises: `look_up().await.temporary()?`.
pub trait Classify<T> {
    /// See [`Failure::temporary`].
    fn temporary(self) -> Result<T, Failure>;
    /// See [`Failure::unknown`].
    fn unknown(self) -> Result<T, Failure>;
}

impl<T, E: Into<BoxError>> Classify<T> for Result<T, E> {
    fn temporary(self) -> Result<T, Failure> {
        self.map_err(Failure::temporary)
    }

    fn unknown(self) -> Result<T, Failure> {
        self.map_err(Failure::unknown)
    }
}
