//! The transaction that a transactional handler is handed.

use std::marker::PhantomData;

use super::Failure;
use crate::store::{OutboxEntry, Transaction, Transactional};
use crate::{Bus, IntoMessage, Result};

/// The store's transaction. What a handler writes in it commits with the ledger row, or not at all.
#[derive(Debug)]
pub struct Tx<S> {
    pub(super) work: Work,
    store: PhantomData<fn() -> S>,
}

/// A transaction with its store's type erased.
#[derive(Debug)]
pub(crate) struct Work {
    pub(crate) transaction: Box<dyn Transaction>,
    pub(crate) bus: Bus,
    pub(crate) outbox: Vec<OutboxEntry>,
    /// Whether the handler may have written. If it has not, its failure needs no rollback.
    pub(crate) touched: bool,
}

impl<S> Tx<S> {
    pub(super) fn new(work: Work) -> Self {
        Self { work, store: PhantomData }
    }
}

impl<S: Transactional> Tx<S> {
    /// The connection, for your own statements. Do not commit or roll back on it.
    pub fn connection(&mut self) -> &mut S::Connection {
        self.work.touched = true;
        let connection = self.work.transaction.connection().downcast_mut();
        connection.expect("a store's transactions have the connection type that it declares")
    }

    /// Publishes a follow-up to the queue `name`, if and when this transaction commits. Returns its id.
    pub fn publish(&mut self, name: &str, message: impl IntoMessage) -> Result<String> {
        let entry = self.work.bus.outbox_entry(name, message)?;
        Ok(self.enqueue(vec![entry]))
    }

    /// As [`Tx::publish`], to every queue that subscribes to the message's kind. A kind with no subscriber
    /// is an error.
    pub async fn publish_by_kind(&mut self, message: impl IntoMessage) -> Result<String> {
        let entries = self.work.bus.outbox_entries(message).await?;
        Ok(self.enqueue(entries))
    }

    /// The entries are copies of one message, and there is at least one.
    fn enqueue(&mut self, entries: Vec<OutboxEntry>) -> String {
        let id = entries[0].message.id.clone();
        self.work.touched = true;
        self.work.outbox.extend(entries);
        id
    }
}

/// An async function or async closure from an input and a [`Tx`] to `Result<R, Failure>`.
///
/// It exists to say that the future borrows the transaction and is `Send`.
pub trait TxFn<'a, I, S: 'a, R>: FnOnce(I, &'a mut Tx<S>) -> Self::Future {
    /// The function's future.
    type Future: Future<Output = Result<R, Failure>> + Send;
}

impl<'a, I, S: 'a, R, F, Fut> TxFn<'a, I, S, R> for F
where
    F: FnOnce(I, &'a mut Tx<S>) -> Fut,
    Fut: Future<Output = Result<R, Failure>> + Send,
{
    type Future = Fut;
}
