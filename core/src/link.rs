//! One subscription at work: it hands out receipts, settles them in batches and keeps leases alive.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use crate::backend::{CancellationToken, Intake, Settlement, Subscription};
use crate::window::Window;
use crate::{Error, ErrorKind, Message, Queue, Result};

/// How long the last acknowledgements, and then the close, may take.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropped, it closes in the background.
#[derive(Debug)]
pub(crate) struct Link(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    subscription: Arc<dyn Subscription>,
    window: Arc<Window>,
    pending: Mutex<Pending>,
    wake: Notify,
    ending: CancellationToken,
    ended: CancellationToken,
}

#[derive(Debug, Default)]
struct Pending {
    batch: Batch,
    /// Closing hands everything back at once and in order, which single releases would spoil.
    closing: bool,
    ended: bool,
    error: Option<Error>,
}

#[derive(Debug, Default)]
struct Batch {
    settlements: Vec<(u64, Settlement)>,
    bytes: usize,
    waiters: Vec<oneshot::Sender<Result<()>>>,
}

/// A message with the means to settle it.
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) message: Message,
    pub(crate) delivery_count: u32,
    pub(crate) receipt: Receipt,
}

/// Settles one delivery, by value. Dropped, the delivery goes back.
#[derive(Debug)]
pub(crate) struct Receipt {
    link: Arc<Shared>,
    tag: u64,
    bytes: usize,
    settlement: Settlement,
    waiter: Option<oneshot::Sender<Result<()>>>,
    pub(crate) lease: CancellationToken,
}

impl Link {
    pub(crate) async fn open(queue: &Queue, intake: &Intake, window: Arc<Window>) -> Result<Self> {
        queue.bus().ensure_open()?;
        let subscription = queue.bus().backend().subscribe(queue.address(), intake).await?;
        let (pending, wake, ended) = Default::default();
        let ending = queue.bus().closed().child_token();
        let shared = Arc::new(Shared { subscription, window, pending, wake, ending, ended });
        tokio::spawn(shared.clone().tend(intake.lease / 4));
        Ok(Self(shared))
    }

    /// What it returns counts against the window until the broker has its settlement.
    pub(crate) async fn receive(&self, max: usize) -> Result<Vec<Arrival>> {
        let batch = tokio::select! {
            biased;
            error = self.failed() => return Err(error),
            batch = self.0.subscription.receive(max) => batch?,
        };
        let mut total = 0;
        let arrivals: Vec<_> = batch
            .into_iter()
            .map(|incoming| {
                let (tag, lease, bytes) = (incoming.tag, incoming.lease, incoming.message.footprint());
                total += bytes;
                let (link, settlement) = (self.0.clone(), Settlement::Release);
                let receipt = Receipt { link, tag, bytes, settlement, waiter: None, lease };
                Arrival { message: incoming.message, delivery_count: incoming.delivery_count.max(1), receipt }
            })
            .collect();
        self.0.window.take(arrivals.len(), total);
        Ok(arrivals)
    }

    /// Resolves once the link is of no more use.
    pub(crate) async fn failed(&self) -> Error {
        self.0.ending.cancelled().await;
        self.0.end_error()
    }

    /// From now on, deliveries that are dropped stay with the subscription until it closes.
    pub(crate) fn hold_releases(&self) {
        self.0.pending.lock().closing = true;
    }

    /// Sends the last acknowledgements, and hands back everything else.
    pub(crate) async fn close(&self) -> Result<()> {
        self.hold_releases();
        self.0.ending.cancel();
        self.0.ended.cancelled().await;
        self.0.pending.lock().error.clone().map_or(Ok(()), Err)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.hold_releases();
        self.0.ending.cancel();
    }
}

impl Shared {
    async fn tend(self: Arc<Self>, renewal: Duration) {
        let _ended = self.ended.clone().drop_guard();
        let renew = async {
            loop {
                sleep(renewal).await;
                self.subscription.renew().await?;
            }
        };
        let give_up = async {
            self.ending.cancelled().await;
            sleep(CLOSE_TIMEOUT).await;
        };
        let silent = || Error::unavailable("the broker did not answer while the subscription closed");
        let served = tokio::select! {
            biased;
            result = self.settle_until_ending() => result,
            result = renew => result,
            () = give_up => Err(silent()),
        };
        let unsent = {
            let mut pending = self.pending.lock();
            pending.ended = true;
            pending.error = served.err();
            std::mem::take(&mut pending.batch)
        };
        self.ending.cancel();
        drop(Sending { link: &self, batch: unsent, result: None });
        if let Err(error) = timeout(CLOSE_TIMEOUT, self.subscription.close()).await.unwrap_or(Err(silent())) {
            self.pending.lock().error.get_or_insert(error);
        }
    }

    async fn settle_until_ending(&self) -> Result<()> {
        loop {
            let last = tokio::select! {
                biased;
                () = self.ending.cancelled() => true,
                () = self.wake.notified() => false,
            };
            // Whoever is about to settle can still join this batch.
            tokio::task::yield_now().await;
            let batch = std::mem::take(&mut self.pending.lock().batch);
            let mut sending = Sending { link: self, batch, result: None };
            if !sending.batch.settlements.is_empty() {
                sending.result.insert(self.subscription.settle(&sending.batch.settlements).await).clone()?;
            }
            if last {
                return Ok(());
            }
        }
    }

    fn end_error(&self) -> Error {
        let error = self.pending.lock().error.clone();
        error.unwrap_or_else(|| Error::new(ErrorKind::Closed, "the subscription is closed"))
    }
}

/// Frees a batch's share of the window and answers its waiters, however its sending ends.
struct Sending<'a> {
    link: &'a Shared,
    batch: Batch,
    result: Option<Result<()>>,
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.link.window.free(self.batch.settlements.len(), self.batch.bytes);
        for waiter in self.batch.waiters.drain(..) {
            let _ = waiter.send(self.result.clone().unwrap_or_else(|| Err(self.link.end_error())));
        }
    }
}

impl Receipt {
    pub(crate) fn ack(mut self) {
        self.settlement = Settlement::Ack;
    }

    /// Settles now, and resolves once the broker has been told.
    pub(crate) fn settle(mut self, settlement: Settlement) -> impl Future<Output = Result<()>> {
        self.settlement = settlement;
        self.told()
    }

    /// Resolves once the broker has been told of its settlement, which is still to be made.
    pub(crate) fn told(&mut self) -> impl Future<Output = Result<()>> + use<> {
        let (waiter, told) = oneshot::channel();
        self.waiter = Some(waiter);
        let link = self.link.clone();
        async move { told.await.unwrap_or_else(|_| Err(link.end_error())) }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let mut pending = self.link.pending.lock();
        if pending.ended || (pending.closing && self.settlement == Settlement::Release) {
            drop(pending);
            return self.link.window.free(1, self.bytes);
        }
        let first = pending.batch.settlements.is_empty();
        pending.batch.settlements.push((self.tag, self.settlement));
        pending.batch.bytes += self.bytes;
        pending.batch.waiters.extend(self.waiter.take());
        drop(pending);
        if first {
            self.link.wake.notify_one();
        }
    }
}
