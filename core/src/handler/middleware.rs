//! The user's own code around every call of a handler.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Erased, Failure, Invocation, Received};

pub(crate) type Middleware =
    Arc<dyn for<'a> Fn(Call<'a>) -> BoxFuture<'a, Result<(), Failure>> + Send + Sync>;

/// A call of a handler that is about to happen.
pub struct Call<'a> {
    pub(super) handler: &'a Erased,
    pub(super) middleware: &'a [Middleware],
    pub(super) invocation: &'a mut Invocation,
}

impl<'a> Call<'a> {
    /// The message, or the messages of a batch.
    pub fn messages(&self) -> &[Received] {
        &self.invocation.messages
    }

    /// Runs the remaining middleware and the handler. For a batch, the result is that of the whole.
    pub fn run(self) -> impl Future<Output = Result<(), Failure>> + Send + 'a {
        match self.middleware.split_first() {
            Some((next, middleware)) => next(Self { middleware, ..self }),
            None => (self.handler)(self.invocation),
        }
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}

/// An async function or async closure from a [`Call`] to its result.
pub trait AroundFn<'a>: FnOnce(Call<'a>) -> Self::Future {
    /// The function's future.
    type Future: Future<Output = Result<(), Failure>> + Send + 'a;
}

impl<'a, F, Fut> AroundFn<'a> for F
where
    F: FnOnce(Call<'a>) -> Fut,
    Fut: Future<Output = Result<(), Failure>> + Send + 'a,
{
    type Future = Fut;
}
