//! Handlers: the user's typed functions, erased to one shape and found by kind and schema.

mod failure;
mod input;
mod middleware;
mod tx;

use futures_util::future::BoxFuture;

pub use failure::{Classify, Failure};
pub(crate) use input::decode;
pub use input::{BatchResults, Input, Received};
pub(crate) use middleware::Middleware;
pub use middleware::{AroundFn, Call};
pub(crate) use tx::Work;
pub use tx::{Tx, TxFn};

use crate::{Message, Reason};

/// Where a handler's effect lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Plain,
    Transactional,
    External { idempotent: bool },
}

/// One call's arguments, and what it leaves behind.
#[derive(Debug, Default)]
pub(crate) struct Invocation {
    pub(crate) messages: Vec<Received>,
    /// Gone if the handler panicked or was cancelled.
    pub(crate) work: Option<Work>,
    /// The members of a batch that failed by themselves, by index.
    pub(crate) failures: Vec<(usize, Failure)>,
}

type Erased = Box<dyn for<'a> Fn(&'a mut Invocation) -> BoxFuture<'a, Result<(), Failure>> + Send + Sync>;

pub(crate) struct Handler {
    pub(crate) route: Option<(&'static str, &'static str)>,
    pub(crate) effect: Effect,
    pub(crate) batch: bool,
    erased: Erased,
}

impl Handler {
    pub(crate) fn single<I: Input, F, Fut>(effect: Effect, function: F) -> Self
    where
        F: FnOnce(I) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        let erased: Erased = Box::new(move |call| {
            let function = function.clone();
            Box::pin(async move { function(I::extract(&call.messages[0])?).await })
        });
        Self { route: I::ROUTE, effect, batch: false, erased }
    }

    pub(crate) fn single_tx<I: Input, S: 'static, F>(function: F) -> Self
    where
        F: for<'a> TxFn<'a, I, S, ()> + Clone + Send + Sync + 'static,
    {
        let erased: Erased = Box::new(move |call| {
            let function = function.clone();
            Box::pin(async move { call.in_transaction(function, I::extract(&call.messages[0])?).await })
        });
        Self { route: I::ROUTE, effect: Effect::Transactional, batch: false, erased }
    }

    pub(crate) fn batch<I: Input, R: BatchResults, F, Fut>(function: F) -> Self
    where
        F: FnOnce(Vec<I>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<R, Failure>> + Send,
    {
        let erased: Erased = Box::new(move |call| {
            let function = function.clone();
            Box::pin(async move {
                let Some((members, inputs)) = call.decode_all() else { return Ok(()) };
                call.note_results(members, function(inputs).await?)
            })
        });
        Self { route: I::ROUTE, effect: Effect::Plain, batch: true, erased }
    }

    pub(crate) fn batch_tx<I: Input, R: BatchResults, S: 'static, F>(function: F) -> Self
    where
        F: for<'a> TxFn<'a, Vec<I>, S, R> + Clone + Send + Sync + 'static,
    {
        let erased: Erased = Box::new(move |call| {
            let function = function.clone();
            Box::pin(async move {
                let Some((members, inputs)) = call.decode_all() else { return Ok(()) };
                let results = call.in_transaction(function, inputs).await?;
                call.note_results(members, results)
            })
        });
        Self { route: I::ROUTE, effect: Effect::Transactional, batch: true, erased }
    }

    pub(crate) fn call<'a>(
        &'a self,
        middleware: &'a [Middleware],
        invocation: &'a mut Invocation,
    ) -> Call<'a> {
        Call { handler: &self.erased, middleware, invocation }
    }
}

impl Invocation {
    async fn in_transaction<I, S: 'static, R>(
        &mut self,
        function: impl for<'a> TxFn<'a, I, S, R>,
        input: I,
    ) -> Result<R, Failure> {
        let mut tx = Tx::new(self.work.take().expect("the engine hands such a handler a transaction"));
        let result = function(input, &mut tx).await;
        self.work = Some(tx.work);
        result
    }

    /// The inputs that decode, with their indices, unless there is none.
    fn decode_all<I: Input>(&mut self) -> Option<(Vec<usize>, Vec<I>)> {
        let decode = |(index, received)| match I::extract(received) {
            Ok(input) => Some((index, input)),
            Err(failure) => {
                self.failures.push((index, failure));
                None
            }
        };
        let decoded: (Vec<_>, Vec<_>) = self.messages.iter().enumerate().filter_map(decode).unzip();
        (!decoded.0.is_empty()).then_some(decoded)
    }

    fn note_results(&mut self, members: Vec<usize>, results: impl BatchResults) -> Result<(), Failure> {
        let Some(results) = results.into_each() else { return Ok(()) };
        if results.len() != members.len() {
            let (given, wanted) = (results.len(), members.len());
            return Err(format!("the batch handler gave {given} results for {wanted} messages").into());
        }
        let failures =
            members.into_iter().zip(results).filter_map(|(index, result)| Some((index, result.err()?)));
        self.failures.extend(failures);
        Ok(())
    }
}

/// The index of the handler for a message, or why it goes to review unseen.
pub(crate) fn route(handlers: &[Handler], message: &Message, ordered: bool) -> Result<usize, Failure> {
    let Message { kind, schema, .. } = message;
    if let Some((name, value)) = message.unreadable_attribute(ordered) {
        return Err(Failure::because(
            Reason::Undecodable,
            format!("cannot read the attribute {name}={value:?}"),
        ));
    }
    message.validate_keys().map_err(|error| Failure::because(Reason::Undecodable, error))?;
    let taking = |route| handlers.iter().position(|handler| handler.route == route);
    let exact = handlers.iter().position(|h| h.route.is_some_and(|route| route == (kind, schema)));
    let (reason, why) = match exact.or_else(|| taking(None)) {
        _ if kind.is_empty() => (Reason::UnknownKind, "the message has no kind".to_owned()),
        Some(_) if message.effect_key.is_empty() => {
            (Reason::MissingKey, "the message has no effect key".into())
        }
        Some(handler) => return Ok(handler),
        None if handlers.iter().any(|handler| handler.route.is_some_and(|(known, _)| known == kind)) => {
            (Reason::UnknownSchema, format!("no handler takes schema {schema:?} of {kind:?}"))
        }
        None => (Reason::UnknownKind, format!("no handler takes kind {kind:?}")),
    };
    Err(Failure::because(reason, why))
}
