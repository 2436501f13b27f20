//! The requests that a subscription makes of its queue.

use std::future;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_sqs::types::MessageSystemAttributeName::{ApproximateReceiveCount, MessageGroupId};
use aws_sdk_sqs::types::{
    ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry, QueueAttributeName,
};
use onceq_core::{Error, ErrorKind, Result};
use tokio::time::sleep;
use uuid::Uuid;

use super::leases::Fetched;
use crate::api::Api;
use crate::batch::{self, MAX_ENTRIES, Reply};
use crate::directory::{Queue, figure};
use crate::{error, names, wire};

/// A poll that runs this far past its wait is no longer just slow.
const OVERDUE: Duration = Duration::from_secs(2);

pub(super) struct Source {
    pub(super) api: Arc<Api>,
    pub(super) queue: Queue,
}

impl Source {
    /// Waits up to `wait` for up to `count` messages, and hides them for `hide`.
    pub(super) async fn receive(&self, count: usize, wait: Duration, hide: Duration) -> Result<Vec<Fetched>> {
        let fifo = names::is_fifo(&self.queue.name);
        let request = (self.api.client().receive_message())
            .queue_url(&self.queue.url)
            .max_number_of_messages(count as i32)
            .wait_time_seconds(wait.as_secs() as i32)
            .visibility_timeout(hide.as_secs() as i32)
            .message_attribute_names("All")
            .message_system_attribute_names(ApproximateReceiveCount)
            .message_system_attribute_names(MessageGroupId)
            // With this, the SDK's resend gets the messages of a lost reply, and their groups do not stall.
            .set_receive_request_attempt_id(fifo.then(|| Uuid::new_v4().to_string()));
        let reply = tokio::select! {
            reply = self.api.call(wait, request.send()) => reply,
            error = self.deleted_after(wait + OVERDUE) => return Err(error),
        };
        let messages = reply.map_err(self.queue.failed_to("receive from"))?.messages.unwrap_or_default();
        messages.into_iter().map(|message| read(message, fifo)).collect()
    }

    /// Some servers never answer a poll whose queue is deleted under it.
    async fn deleted_after(&self, time: Duration) -> Error {
        sleep(time).await;
        match self.queue.attributes(&self.api).await {
            Err(error) if error.kind() == ErrorKind::NotFound => error,
            _ => future::pending().await,
        }
    }

    pub(super) async fn seems_empty(&self) -> Result<bool> {
        let attributes = self.queue.attributes(&self.api).await?;
        Ok(figure(&attributes, &QueueAttributeName::ApproximateNumberOfMessages) == 0)
    }

    /// Deletes up to ten messages.
    pub(super) async fn delete(&self, receipts: &[String]) -> Result<()> {
        let sent = batch::send(receipts.len(), |indexes| async move {
            let entry = |index: usize| {
                let entry = DeleteMessageBatchRequestEntry::builder().id(index.to_string());
                entry.receipt_handle(&receipts[index]).build().map_err(error::from_builder)
            };
            let entries = indexes.into_iter().map(entry).collect::<Result<_>>()?;
            let request = self.api.client().delete_message_batch().queue_url(&self.queue.url);
            let reply = self.api.call(Duration::ZERO, request.set_entries(Some(entries)).send()).await?;
            let successful = reply.successful.into_iter().map(|entry| entry.id).collect();
            Ok(Reply { successful, failed: reply.failed })
        });
        if sent.await.and_then(accepted).map_err(self.queue.failed_to("acknowledge on"))?.contains(&false) {
            tracing::warn!(
                queue = self.queue.name,
                "an acknowledgement came too late; its message may return"
            );
        }
        Ok(())
    }

    /// Hides each message for its time, counted from now, and says of each whether it was still ours.
    pub(super) async fn hide(&self, changes: &[(String, Duration)]) -> Result<Vec<bool>> {
        let requests = changes.chunks(MAX_ENTRIES).map(|changes| self.hide_ten(changes)).collect();
        let replies: Result<Vec<_>> = batch::overlap(batch::OVERLAP, requests).await.into_iter().collect();
        Ok(replies.map_err(self.queue.failed_to("change a lease on"))?.concat())
    }

    async fn hide_ten(&self, changes: &[(String, Duration)]) -> Result<Vec<bool>> {
        let sent = batch::send(changes.len(), |indexes| async move {
            let entry = |index: usize| {
                let (receipt, time) = &changes[index];
                let entry = ChangeMessageVisibilityBatchRequestEntry::builder().id(index.to_string());
                let entry = entry.receipt_handle(receipt).visibility_timeout(time.as_secs() as i32);
                entry.build().map_err(error::from_builder)
            };
            let entries = indexes.into_iter().map(entry).collect::<Result<_>>()?;
            let request = self.api.client().change_message_visibility_batch().queue_url(&self.queue.url);
            let reply = self.api.call(Duration::ZERO, request.set_entries(Some(entries)).send()).await?;
            let successful = reply.successful.into_iter().map(|entry| entry.id).collect();
            Ok(Reply { successful, failed: reply.failed })
        });
        accepted(sent.await?)
    }
}

/// SQS refuses an entry whose receipt has expired. That is one lease lost, and no fault of the connection.
fn accepted(results: Vec<Result<()>>) -> Result<Vec<bool>> {
    let sort = |result: Result<()>| match result {
        Err(error) if error.kind() == ErrorKind::Refused => Ok(false),
        result => result.map(|()| true),
    };
    results.into_iter().map(sort).collect()
}

fn read(raw: aws_sdk_sqs::types::Message, fifo: bool) -> Result<Fetched> {
    let receipt =
        raw.receipt_handle.ok_or_else(|| Error::unavailable("SQS sent a message with no receipt"))?;
    let attributes = raw.message_attributes.unwrap_or_default().into_iter().collect();
    let mut message = wire::decode(raw.body.unwrap_or_default(), attributes);
    let mut system = raw.attributes.unwrap_or_default();
    // On a standard queue a group id only names a tenant.
    let group = system.remove(&MessageGroupId).filter(|_| fifo);
    if message.sequence_key.is_none() {
        message.sequence_key = group.clone().filter(|group| names::is_key(group));
    }
    // With no count, it may have been delivered before.
    let count = system.get(&ApproximateReceiveCount).and_then(|count| count.parse().ok()).unwrap_or(2);
    Ok(Fetched { message, receipt, group, delivery_count: u32::max(count, 1) })
}
