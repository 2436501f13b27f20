//! SQS, by the plain SDK.

use anyhow::Result;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_sqs::Client;
use aws_sdk_sqs::config::Credentials;
use aws_sdk_sqs::types::QueueAttributeName;
use onceq::backend::ServerUrl;

/// Makes a queue hold back every message, and returns the name of that setting.
pub(crate) async fn drift(url: &str, queue: &str) -> Result<&'static str> {
    let mut url: ServerUrl = url.parse()?;
    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    if let Some(endpoint) = url.take::<String>("endpoint")? {
        loader = loader.endpoint_url(endpoint.trim_end_matches('/'));
    }
    if let Some(region) = url.hosts.pop() {
        loader = loader.region(Region::new(region));
    }
    if let Some((key, secret)) = url.user.zip(url.password) {
        loader = loader.credentials_provider(Credentials::new(key, secret, None, None, "onceq"));
    }
    let client = Client::new(&loader.load().await);
    let address = client.get_queue_url().queue_name(queue).send().await?.queue_url;
    let change = client.set_queue_attributes().set_queue_url(address);
    change.attributes(QueueAttributeName::DelaySeconds, "1").send().await?;
    Ok("DelaySeconds")
}
