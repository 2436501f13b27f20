//! A memory backend with a defect.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use onceq::backend::{Address, Backend, Incoming, Intake, Part, Settlement, Subscription};
use onceq::memory::MemoryBroker;
use onceq::{Message, Result};
use parking_lot::Mutex;

use crate::Suite;
use crate::faults::{BrokerTap, Tapped};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Defect {
    AcksEarly,
    AcksEverythingBefore,
    ForgetsAcks,
    DropsAPublish,
    PublishesTwice,
    ConfirmsUnroutable,
    StrandsWhenCancelled,
    HidesTheFlag,
    StopsCounting,
    Reorders,
    HasNoDelay,
    RetriesEarly,
    DropsHeaders,
    AddsHeaders,
    DamagesLargeBodies,
}

/// The queues that were published to or read.
pub(super) type Made = Mutex<Vec<Address>>;

pub(super) fn suite(defect: Defect) -> Suite {
    let broker = MemoryBroker::default();
    Suite::new().connector(move |_| {
        let defective = Defective { broker: broker.clone(), defect: Some(defect), made: Arc::default() };
        std::future::ready(Ok(Arc::new(Tapped(defective)) as Arc<dyn Backend>))
    })
}

pub(super) fn noting(broker: MemoryBroker, made: Arc<Made>) -> Arc<dyn Backend> {
    Arc::new(Tapped(Defective { broker, defect: None, made }))
}

#[derive(Debug)]
struct Defective {
    broker: MemoryBroker,
    defect: Option<Defect>,
    made: Arc<Made>,
}

#[async_trait]
impl BrokerTap for Defective {
    fn inner(&self) -> &dyn Backend {
        &self.broker
    }

    async fn publish(&self, queue: &Address, mut part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        self.made.lock().push(queue.clone());
        let mut sent: Vec<_> = batch.iter().map(|message| Message::clone(message)).collect();
        for message in &mut sent {
            match self.defect {
                Some(Defect::RetriesEarly) => message.progress.due = None,
                Some(Defect::DropsHeaders) => message.headers.clear(),
                Some(Defect::AddsHeaders) => {
                    drop(message.headers.insert(fastrand::u64(..).to_string(), "hop".into()))
                }
                Some(Defect::DamagesLargeBodies) if message.body.len() > 1 << 20 => {
                    message.body = [&message.body[..100], &message.body[101..]].concat().into();
                }
                _ => {}
            }
        }
        match self.defect {
            Some(Defect::DropsAPublish) => sent.retain(|message| message.id != "m7"),
            Some(Defect::PublishesTwice) => sent.extend(sent.clone()),
            Some(Defect::Reorders) => sent.rchunks_exact_mut(2).skip(1).for_each(|pair| pair.swap(0, 1)),
            Some(Defect::HasNoDelay | Defect::RetriesEarly) if matches!(part, Part::Delay(_)) => {
                part = Part::Main
            }
            _ => {}
        }
        let sent: Vec<_> = sent.into_iter().map(Arc::new).collect();
        let result = self.broker.publish(queue, part, &sent).await.pop().unwrap_or(Ok(()));
        vec![if self.defect == Some(Defect::ConfirmsUnroutable) { Ok(()) } else { result }; batch.len()]
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        self.made.lock().push(queue.clone());
        let inner = self.broker.subscribe(queue, intake).await?;
        Ok(match self.defect {
            Some(defect) => Arc::new(DefectiveSubscription { inner, defect }),
            None => inner,
        })
    }
}

#[derive(Debug)]
struct DefectiveSubscription {
    inner: Arc<dyn Subscription>,
    defect: Defect,
}

#[async_trait]
impl Subscription for DefectiveSubscription {
    async fn receive(&self, max: usize) -> Result<Vec<Incoming>> {
        let mut batch = self.inner.receive(max).await?;
        for incoming in &mut batch {
            match self.defect {
                Defect::AcksEarly => self.inner.settle(&[(incoming.tag, Settlement::Ack)]).await?,
                Defect::HidesTheFlag => incoming.delivery_count = 1,
                Defect::StopsCounting => incoming.delivery_count = incoming.delivery_count.min(2),
                Defect::StrandsWhenCancelled => tokio::time::sleep(Duration::from_millis(50)).await,
                _ => {}
            }
        }
        Ok(batch)
    }

    async fn settle(&self, batch: &[(u64, Settlement)]) -> Result<()> {
        let highest = batch.iter().map(|(tag, _)| *tag).max().unwrap_or_default();
        match self.defect {
            Defect::ForgetsAcks => Ok(()),
            Defect::AcksEverythingBefore => {
                self.inner.settle(&(0..=highest).map(|tag| (tag, Settlement::Ack)).collect::<Vec<_>>()).await
            }
            _ => self.inner.settle(batch).await,
        }
    }

    async fn renew(&self) -> Result<()> {
        self.inner.renew().await
    }

    async fn close(&self) -> Result<()> {
        self.inner.close().await
    }
}
