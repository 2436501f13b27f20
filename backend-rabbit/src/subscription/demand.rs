//! Takes messages one by one with `basic.get`, so that none is delivered before it is asked for.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lapin::message::BasicGetMessage;
use lapin::options::BasicGetOptions;
use onceq_core::Result;
use onceq_core::backend::Incoming;
use tokio::sync::Mutex;

use super::hold::Hold;
use crate::failure::answer;

/// Each message is a round trip, and the first should not wait for a thousand more.
const MAX_BATCH: usize = 100;

type Get = BoxFuture<'static, lapin::Result<Option<BasicGetMessage>>>;

pub(super) struct Demand {
    max_bytes: usize,
    /// A request that a cancelled call left for the next one.
    asked: Mutex<Option<Get>>,
}

impl Demand {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, asked: Mutex::default() }
    }

    pub(super) async fn receive(&self, hold: &Hold, max: usize) -> Result<Vec<Incoming>> {
        let mut asked = self.asked.lock().await;
        let mut bytes = 0;
        while hold.buffered() < max.min(MAX_BATCH) && bytes < self.max_bytes.max(1) {
            hold.ensure_live()?;
            let fresh = asked.is_none();
            let get = asked.get_or_insert_with(|| {
                hold.unanswered.store(0, Relaxed);
                let (channel, name) = (hold.channel.clone(), hold.name.as_str().into());
                async move { channel.basic_get(name, BasicGetOptions::default()).await }.boxed()
            });
            let got = answer(get).await;
            *asked = None;
            match got.map_err(|error| hold.end(error))? {
                Some(got) => {
                    let incoming = hold.decode(got.delivery);
                    bytes += incoming.message.footprint();
                    hold.put(vec![incoming]);
                }
                None if fresh => break,
                // The queue was empty when an earlier call asked, which says nothing about now.
                None => {}
            }
        }
        hold.take(max)
    }
}

impl fmt::Debug for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Demand").finish_non_exhaustive()
    }
}
