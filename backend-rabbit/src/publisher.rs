//! Confirmed publishing. Each batch has a channel to itself while it is in flight, so a returned
//! message or a closed channel concerns that batch alone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use lapin::message::BasicReturnMessage;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions, ExchangeDeclareOptions};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Confirmation, Connection, ExchangeKind};
use onceq_core::{Error, ErrorKind, Message, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::codec;
use crate::failure::{PATIENCE, answer, classify, silence, within};
use crate::layout::{Route, short};
use crate::link::Link;

/// Well below the 2,047 channels that a connection may have by default.
const MAX_LANES: usize = 100;
/// A large batch gets a second more for each this many bytes.
const SLOW_BYTES_PER_SECOND: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct Publisher {
    link: Link,
    max_body: usize,
    idle: Mutex<Vec<Lane>>,
    permits: Semaphore,
}

/// A channel in confirm mode with nothing in flight.
#[derive(Debug)]
struct Lane {
    connection: Arc<Connection>,
    channel: Channel,
    /// The last exchange that was seen to exist.
    exchange: String,
}

type Reply = lapin::Result<Confirmation>;

impl Publisher {
    pub(crate) fn new(link: Link, max_body: usize) -> Self {
        Self { link, max_body, idle: Mutex::default(), permits: Semaphore::new(MAX_LANES) }
    }

    pub(crate) async fn publish(&self, route: &Route, batch: &[Arc<Message>]) -> Vec<Result<()>> {
        // Another producer's body may be over our limit and yet within the broker's. It goes alone,
        // because a refusal closes the channel.
        let fits = |message: &Message| message.body.len() <= self.max_body;
        let mut results = Vec::with_capacity(batch.len());
        for run in batch.chunk_by(|a, b| fits(a) && fits(b)) {
            let sent = self.send(route, run).await.unwrap_or_else(|error| vec![Err(error); run.len()]);
            results.extend(sent.into_iter().zip(run).map(|(result, message)| {
                result
                    .map_err(|error| error.context(format_args!("cannot publish to {}", route.key(message))))
            }));
        }
        results
    }

    pub(crate) async fn close(&self) {
        self.link.close().await;
        self.idle.lock().clear();
    }

    /// An outer error holds for the whole batch.
    async fn send(&self, route: &Route, batch: &[Arc<Message>]) -> Result<Vec<Result<()>>> {
        route.queues.iter().try_for_each(|name| short(name).map(drop))?;
        let _permit = within(PATIENCE, async { Ok(self.permits.acquire().await) }).await?;
        let lane = self.lane(&route.exchange).await?;

        let bytes: usize = batch.iter().map(|message| message.body.len()).sum();
        let limit = PATIENCE + Duration::from_secs((bytes / SLOW_BYTES_PER_SECOND) as u64);
        // A lane that is dropped, here or by cancellation, takes its late replies with it.
        let Ok(replies) = timeout(limit, lane.publish(route, batch)).await else {
            let error = if lane.connection.status().blocked() { blocked() } else { silence(limit) };
            return Err(error.in_doubt());
        };
        let results = judge(route, batch, replies, lane.frame_max());
        self.idle.lock().push(lane);
        Ok(results)
    }

    async fn lane(&self, exchange: &str) -> Result<Lane> {
        let connection = self.link.connection().await?;
        if connection.status().blocked() {
            return Err(blocked());
        }
        let idle = std::iter::from_fn(|| self.idle.lock().pop())
            .find(|lane| Arc::ptr_eq(&lane.connection, &connection) && lane.channel.status().connected());
        let mut lane = match idle {
            Some(lane) => lane,
            None => {
                let channel = answer(connection.create_channel()).await?;
                answer(channel.confirm_select(ConfirmSelectOptions::default())).await?;
                Lane { connection, channel, exchange: String::new() }
            }
        };
        // Publishing to a missing exchange would close the channel and leave the whole batch in doubt.
        if !exchange.is_empty() && lane.exchange != exchange {
            let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
            let none = FieldTable::default();
            answer(lane.channel.exchange_declare(exchange.into(), ExchangeKind::Direct, passive, none))
                .await?;
            lane.exchange = exchange.into();
        }
        Ok(lane)
    }
}

impl Lane {
    fn frame_max(&self) -> usize {
        self.connection.configuration().frame_max() as usize
    }

    async fn publish(&self, route: &Route, batch: &[Arc<Message>]) -> Vec<Reply> {
        let frame_max = self.frame_max();
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let mut writes = Vec::with_capacity(batch.len());
        for message in batch {
            let mut write = Box::pin(maybe_done(async move {
                let (properties, body) = codec::encode(message, frame_max);
                let (exchange, key) = (route.exchange.as_str().into(), route.key(message).into());
                self.channel.basic_publish(exchange, key, options, &body, properties).await?.await
            }));
            // The first poll queues the frames, so the batch goes out in order and in few writes.
            write.as_mut().now_or_never();
            writes.push(write);
        }
        // The last confirm usually covers the rest, so waiting backwards wakes this task least.
        for write in writes.iter_mut().rev() {
            write.await;
        }
        writes.iter_mut().filter_map(|write| write.as_mut().take_output()).collect()
    }
}

/// One result for each message, from the broker's replies.
fn judge(route: &Route, batch: &[Arc<Message>], replies: Vec<Reply>, frame_max: usize) -> Vec<Result<()>> {
    let largest = batch.iter().map(|message| message.body.len()).max();
    let mut returns = Vec::new();
    let result = |(reply, message): (Reply, &Arc<Message>)| match reply {
        Ok(Confirmation::Ack(returned)) => {
            returns.extend(returned);
            Ok(())
        }
        Ok(nack) => {
            returns.extend(nack.take_message());
            // The broker also sends a nack when a queue fails with the message in its hands.
            Err(Error::new(ErrorKind::Refused, "the queue is full or failing").in_doubt())
        }
        Err(cause) if cause.is_amqp_soft_error() && batch.len() == 1 => Err(classify(cause)),
        Err(cause) => Err(match classify(cause) {
            error if error.kind() == ErrorKind::TooLarge && Some(message.body.len()) < largest => {
                Error::unavailable("the broker closed the channel over a larger message").in_doubt()
            }
            error => error.in_doubt(),
        }),
    };
    let mut results: Vec<_> = replies.into_iter().zip(batch).map(result).collect();
    if !returns.is_empty() {
        mark_returned(route, batch, frame_max, &returns, &mut results);
    }
    results
}

/// lapin hands a return to whichever publish is confirmed next, so returns are matched by content. If
/// only some of several equal copies came back, each of them is in doubt.
fn mark_returned(
    route: &Route,
    batch: &[Arc<Message>],
    frame_max: usize,
    returns: &[BasicReturnMessage],
    results: &mut [Result<()>],
) {
    let id = |properties: &BasicProperties| properties.message_id().clone();
    let encoded: Vec<_> = batch.iter().map(|message| codec::encode(message, frame_max)).collect();
    let mut copies: HashMap<_, (Vec<usize>, usize)> = HashMap::new();
    for (index, (message, (properties, body))) in batch.iter().zip(&encoded).enumerate() {
        copies.entry((route.key(message), id(properties), &body[..])).or_default().0.push(index);
    }
    for returned in returns {
        let content = (returned.routing_key.as_str(), id(&returned.properties), &returned.data[..]);
        let Some((_, came_back)) = copies.get_mut(&content) else {
            // A broker plugin changed the message, so it could be any of them.
            return results.fill(Err(unroutable().in_doubt()));
        };
        *came_back += 1;
    }
    for (indices, came_back) in copies.into_values().filter(|(_, came_back)| *came_back > 0) {
        let error = if came_back < indices.len() { unroutable().in_doubt() } else { unroutable() };
        indices.into_iter().for_each(|index| results[index] = Err(error.clone()));
    }
}

fn unroutable() -> Error {
    Error::new(ErrorKind::NotFound, "the queue or its binding is missing; create the queue again")
}

fn blocked() -> Error {
    Error::unavailable("RabbitMQ blocks publishers because it is short of memory or disk")
}
