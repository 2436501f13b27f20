//! The memory broker as one process sees it: across a network, with the capabilities that the seed drew.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use onceq_core::backend::{
    Address, Backend, CancellationToken, Capabilities, Counting, Counts, Incoming, Intake, Part, Settlement,
    Subscription, Survey, ladder_step,
};
use onceq_core::{Bus, Error, Message, Queue, Result, Timestamp};
use parking_lot::Mutex;

use super::history::What;
use super::plan::{Fault, Sabotage};
use super::world::{Node, index};

pub(super) const QUEUE: &str = "work";
/// Takes the follow-ups. Nobody consumes it.
pub(super) const ECHO: &str = "echo";

pub(super) async fn connect(node: &Arc<Node>) -> Queue {
    let settings = &node.world.plan.settings;
    let capabilities = Capabilities {
        counting: settings.counting,
        delays: settings.delays,
        prefix_publish: settings.prefix_publish,
        publish_batch: 4,
        publish_slots: 3,
        ..node.world.broker.capabilities().clone()
    };
    let bus = Bus::new(Arc::new(Remote { node: node.clone(), capabilities }), "sim").unwrap();
    bus.ordered_queue(ECHO).await.unwrap();
    if settings.ordered { bus.ordered_queue(QUEUE).await } else { bus.queue(QUEUE).await }.unwrap()
}

#[derive(Debug)]
struct Remote {
    node: Arc<Node>,
    capabilities: Capabilities,
}

impl Remote {
    async fn store(&self, queue: &Address, part: Part, message: &Arc<Message>) -> Result<()> {
        let node = &self.node;
        let part = match part {
            Part::Delay(_) if !self.capabilities.delays => return Err(Error::invalid("no delays here")),
            Part::Delay(delay) => Part::Delay(ladder_step(delay)),
            part => part,
        };
        if !(node.sabotages(Sabotage::ConfirmWithoutStoring) && node.world.chance(0.1)) {
            node.world.broker.publish(queue, part, std::slice::from_ref(message)).await.remove(0)?;
        }
        node.log_about(message, if queue.queue() == ECHO { What::Echoed } else { What::Arrived(part) });
        if let Some(verdict) = message.progress.verdict.as_ref().filter(|_| part == Part::Review) {
            node.log_about(
                message,
                What::Reviewed { reason: verdict.reason, attempts: message.progress.attempts },
            );
        }
        Ok(())
    }
}

#[async_trait]
impl Backend for Remote {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn now(&self) -> Timestamp {
        self.node.world.broker.now()
    }

    fn check(&self, message: &Message) -> Result<()> {
        self.node.world.broker.check(message)
    }

    async fn publish(&self, queue: &Address, part: Part, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        let node = &self.node;
        if let Err(error) = node.reach(Fault::BrokerOutage).await {
            return vec![Err(error); batch.len()];
        }
        let mut results: Vec<Result<()>> = Vec::new();
        for message in batch {
            let send = async {
                if self.capabilities.prefix_publish && results.iter().any(Result::is_err) {
                    return Err(Error::unavailable("behind a failure"));
                }
                node.fail_on(Fault::FailedPublish)?;
                self.store(queue, part, message).await?;
                if node.strikes(Fault::Duplicate) {
                    self.store(queue, part, message).await?;
                }
                node.fail_on(Fault::LostConfirm).map_err(Error::in_doubt)
            };
            results.push(send.await);
        }
        node.step().await;
        results
    }

    async fn subscribe(&self, queue: &Address, intake: &Intake) -> Result<Arc<dyn Subscription>> {
        let node = self.node.clone();
        node.reach(Fault::BrokerOutage).await?;
        let inner = node.world.broker.subscribe(queue, intake).await?;
        if !node.vanishes {
            let (dead, connection) = (node.dead.clone(), Arc::downgrade(&inner));
            tokio::spawn(async move {
                dead.cancelled().await;
                connection.upgrade()?.close().await.ok()
            });
        }
        node.step().await;
        let (lease, unsettled) = Default::default();
        Ok(Arc::new(Channel { node, inner, part: intake.part, lease, unsettled }))
    }

    async fn exists(&self, queue: &Address) -> Result<bool> {
        self.node.world.broker.exists(queue).await
    }

    async fn create(&self, queue: &Address) -> Result<()> {
        self.node.world.broker.create(queue).await
    }

    async fn survey(&self, queues: &[Address]) -> Result<Vec<Survey>> {
        self.node.world.broker.survey(queues).await
    }

    async fn count(&self, queue: &Address) -> Result<Counts> {
        self.node.reach(Fault::BrokerOutage).await?;
        self.node.world.broker.count(queue).await
    }

    async fn delete(&self, queue: &Address) -> Result<()> {
        self.node.world.broker.delete(queue).await
    }

    async fn close(&self) {}
}

#[derive(Debug)]
struct Channel {
    node: Arc<Node>,
    inner: Arc<dyn Subscription>,
    part: Part,
    /// Not the broker's own: a process learns of a lost lease only when a call fails.
    lease: CancellationToken,
    unsettled: Mutex<BTreeMap<u64, usize>>,
}

impl Channel {
    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let result = async {
            self.node.reach(Fault::BrokerOutage).await?;
            if self.lease.is_cancelled() {
                return Err(Error::unavailable("the link is broken"));
            }
            let result = call.await;
            self.node.step().await;
            self.node.fail_on(Fault::BrokenLink).and(result)
        };
        result.await.inspect_err(|_| self.lease.cancel())
    }

    fn hand_out(&self, incoming: Incoming) -> Incoming {
        let count = match self.node.world.plan.settings.counting {
            Counting::FlagOnly => incoming.delivery_count.min(2),
            _ => incoming.delivery_count,
        };
        let (message, mut unsettled) = (index(&incoming.message.id), self.unsettled.lock());
        unsettled.insert(incoming.tag, message);
        self.node.log(message, What::Delivered { part: self.part, count, unsettled: unsettled.len() });
        if self.part == Part::Isolation {
            self.node.log(message, What::Charged);
        }
        Incoming { delivery_count: count, lease: self.lease.clone(), ..incoming }
    }
}

#[async_trait]
impl Subscription for Channel {
    async fn receive(&self, max: usize) -> Result<Vec<Incoming>> {
        let max = max + usize::from(self.node.sabotages(Sabotage::DeliverTooMany));
        self.call(async {
            Ok(self.inner.receive(max).await?.into_iter().map(|one| self.hand_out(one)).collect())
        })
        .await
    }

    async fn settle(&self, batch: &[(u64, Settlement)]) -> Result<()> {
        let node = &self.node;
        self.call(async {
            // An ack is lost with its connection, and the sender hears of that only later.
            let breaks = node.strikes(Fault::LostAck);
            for &(tag, settlement) in batch {
                let message = self.unsettled.lock().remove(&tag);
                if message.is_none() {
                    node.log(None, What::Broke(format!("tag {tag} was settled twice")));
                }
                if !breaks || node.world.chance(0.3) {
                    self.inner.settle(&[(tag, settlement)]).await?;
                    if settlement == Settlement::Ack {
                        node.log(message, What::Acked);
                    }
                }
            }
            if breaks { self.inner.close().await } else { Ok(()) }
        })
        .await
    }

    async fn renew(&self) -> Result<()> {
        self.call(self.inner.renew()).await
    }

    async fn close(&self) -> Result<()> {
        self.lease.cancel();
        self.node.reach(Fault::BrokerOutage).await?;
        self.inner.close().await
    }
}
