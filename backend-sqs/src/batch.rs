//! Fits entries into batch requests, and gives each entry of a reply its own result.

use std::time::Duration;

use aws_sdk_sqs::types::BatchResultErrorEntry;
use futures_util::{StreamExt, stream};
use onceq_core::{Error, ErrorKind, Result};

use crate::error;
use crate::wire::MAX_BYTES;

/// AWS's limit for every batch request, and for one receive.
pub(crate) const MAX_ENTRIES: usize = 10;
/// How many requests of one kind run at once: ten thousand messages a second at a round trip of 20 ms.
pub(crate) const OVERLAP: usize = 20;
/// The SDK resends a request that failed, but not the entries that failed inside a good reply.
const RESEND_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];

/// Splits `entries` into requests within AWS's limits, keeping their order.
pub(crate) fn pack<T>(entries: Vec<T>, size: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let mut requests: Vec<Vec<T>> = Vec::new();
    let mut bytes = 0;
    for entry in entries {
        bytes += size(&entry);
        match requests.last_mut() {
            Some(request) if request.len() < MAX_ENTRIES && bytes <= MAX_BYTES => request.push(entry),
            _ => {
                bytes = size(&entry);
                requests.push(vec![entry]);
            }
        }
    }
    requests
}

/// Runs up to `width` calls at once, and returns their results in order.
pub(crate) async fn overlap<T>(width: usize, calls: Vec<impl Future<Output = T>>) -> Vec<T> {
    stream::iter(calls).buffered(width).collect().await
}

/// What SQS said of each entry of one request.
pub(crate) struct Reply {
    pub(crate) successful: Vec<String>,
    pub(crate) failed: Vec<BatchResultErrorEntry>,
}

impl Reply {
    fn result(&self, index: usize) -> Result<()> {
        let id = index.to_string();
        match self.failed.iter().find(|entry| entry.id() == id) {
            Some(entry) => Err(error::from_entry(entry)),
            None if self.successful.contains(&id) => Ok(()),
            None => Err(Error::unavailable("SQS's reply left this entry out")),
        }
    }
}

/// Sends `count` entries, and again those that failed through no fault of their own. `request` gets the
/// indexes of the entries to send, and must use each as its entry's id.
pub(crate) async fn send<F>(count: usize, request: impl Fn(Vec<usize>) -> F) -> Result<Vec<Result<()>>>
where
    F: Future<Output = Result<Reply>>,
{
    let reply = request((0..count).collect()).await?;
    let mut results: Vec<_> = (0..count).map(|index| reply.result(index)).collect();
    for pause in RESEND_PAUSES {
        let is_passing = |error: &Error| error.kind() == ErrorKind::Unavailable;
        let again: Vec<_> =
            (0..count).filter(|&index| results[index].as_ref().is_err_and(is_passing)).collect();
        if again.is_empty() {
            break;
        }
        tokio::time::sleep(pause).await;
        // Only success replaces an entry's first error, after which it may have been carried out.
        let Ok(reply) = request(again.clone()).await else { break };
        for index in again.into_iter().filter(|&index| reply.result(index).is_ok()) {
            results[index] = Ok(());
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn requests_keep_the_order_and_the_limits_and_are_full(
            sizes in vec(prop_oneof![8 => 1..2000usize, 1 => 1..=MAX_BYTES, 1 => Just(MAX_BYTES / 2)], 0..60),
        ) {
            let requests = pack(sizes.clone(), |size| *size);
            prop_assert_eq!(requests.concat(), sizes);
            let fits = |request: &[usize]| request.len() <= 10 && request.iter().sum::<usize>() <= 1_048_576;
            prop_assert!(requests.iter().all(|request| !request.is_empty() && fits(request)));
            for pair in requests.windows(2) {
                prop_assert!(!fits(&[&pair[0][..], &pair[1][..1]].concat()));
            }
        }
    }
}
