//! From a URL to a client that is known to work.

use std::time::Duration;

use aws_config::{BehaviorVersion, Region};
use aws_sdk_sqs::Client;
use aws_sdk_sqs::config::Credentials;
use onceq_core::backend::ServerUrl;
use onceq_core::{Error, ErrorKind, Result};
use url::Url;

use crate::api::Api;
use crate::error::code;

pub(crate) async fn client(mut url: ServerUrl) -> Result<Client> {
    let endpoint: Option<Url> = url.take("endpoint")?;
    url.refuse_rest(&["endpoint"])?;
    let invalid = |why: &str| Error::invalid(format!("{url}: {why}"));
    let is_region = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if url.hosts.len() > 1 || !url.hosts.iter().all(|host| is_region(host)) || !url.path.is_empty() {
        return Err(invalid("write sqs://REGION, and a server's address as ?endpoint=http://HOST:PORT"));
    }

    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    if let Some(region) = url.hosts.first() {
        loader = loader.region(Region::new(region.clone()));
    }
    if let Some(endpoint) = endpoint {
        if !matches!(endpoint.scheme(), "http" | "https") || endpoint.authority().contains('@') {
            return Err(invalid("the endpoint must be an http:// or https:// URL with no credentials"));
        }
        loader = loader.endpoint_url(endpoint.as_str().trim_end_matches('/'));
    }
    match (&url.user, &url.password) {
        (Some(key), Some(secret)) => {
            loader = loader.credentials_provider(Credentials::new(key, secret, None, None, "onceq"));
        }
        (None, None) => {}
        _ => return Err(invalid("give both an access key and its secret, as sqs://KEY:SECRET@REGION")),
    }
    let config = loader.load().await;
    if config.region().is_none() {
        return Err(invalid("no region is set: write sqs://REGION, or set AWS_REGION"));
    }
    Ok(Client::new(&config))
}

/// Asks for a queue that nobody has. SQS checks the signature before the permission, so both "no such
/// queue" and "not allowed" prove the credentials, and the probe itself needs no right.
pub(crate) async fn probe(api: &Api) -> Result<()> {
    let request = api.client().get_queue_url().queue_name("onceq--probe");
    match api.call(Duration::ZERO, request.send()).await {
        Err(error) if error.kind() != ErrorKind::NotFound && !code(&error).starts_with("AccessDenied") => {
            Err(error)
        }
        _ => Ok(()),
    }
}
