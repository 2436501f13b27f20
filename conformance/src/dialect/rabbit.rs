//! RabbitMQ, by plain AMQP.

use anyhow::{Context, Result};
use lapin::options::{ExchangeDeleteOptions, QueueDeclareOptions, QueueDeleteOptions};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::{AMQPUri, SASLMechanism};
use lapin::{Channel, Connection, ConnectionProperties};
use onceq::backend::ServerUrl;

use crate::scenario::not_run;

/// Deletes what outlives the queues of a namespace.
pub(crate) async fn sweep(url: &str, namespace: &str) -> Result<()> {
    let (exchange, options) = (exchange(namespace), ExchangeDeleteOptions::default());
    on_channel(url, async |channel| channel.exchange_delete(exchange.into(), options).await).await
}

pub(crate) async fn unbind(url: &str, namespace: &str, queue: &str) -> Result<()> {
    let (exchange, none) = (exchange(namespace), FieldTable::default());
    on_channel(url, async |channel| {
        channel.queue_unbind(queue.into(), exchange.into(), queue.into(), none).await
    })
    .await
}

/// Replaces an empty queue by one with a length limit, and returns the name of that setting.
pub(crate) async fn drift(url: &str, queue: &str) -> Result<&'static str> {
    if url.parse::<ServerUrl>()?.take::<String>("management")?.is_none() {
        return not_run("AMQP cannot read a queue's settings; add the option `management` to the URL");
    }
    let mut arguments = FieldTable::default();
    arguments.insert("x-max-length".into(), AMQPValue::LongInt(1000));
    let replace = async |channel: Channel| {
        channel.queue_delete(queue.into(), QueueDeleteOptions::default()).await?;
        channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await.map(drop)
    };
    on_channel(url, replace).await.map(|()| "max-length")
}

fn exchange(namespace: &str) -> String {
    format!("{namespace}.queues")
}

async fn on_channel<F>(url: &str, act: impl FnOnce(Channel) -> F) -> Result<()>
where
    F: Future<Output = lapin::Result<()>>,
{
    let mut url: ServerUrl = url.parse()?;
    let host = url.hosts.first().context("the URL names no host")?;
    let mut uri: AMQPUri = format!("{}://{host}", url.scheme).parse().map_err(anyhow::Error::msg)?;
    let user = &mut uri.authority.userinfo;
    user.username = url.user.take().unwrap_or(user.username.clone());
    user.password = url.password.take().unwrap_or(user.password.clone());
    uri.vhost = Some(url.path.clone()).filter(|vhost| !vhost.is_empty()).unwrap_or(uri.vhost);
    let options = url.take_rest();
    let external = options.get("auth_mechanism").is_some_and(|mechanism| mechanism == "external");
    uri.query.auth_mechanism = external.then_some(SASLMechanism::External);
    let file = |option| options.get(option).map(std::fs::read_to_string).transpose();
    let identity = file("certfile")?.zip(file("keyfile")?);
    let identity = identity.map(|(pem, key)| OwnedIdentity::PKCS8 { pem: pem.into(), key: key.into() });
    let tls = OwnedTLSConfig { identity, cert_chain: file("cacertfile")? };

    let (properties, runtime) = (ConnectionProperties::default(), lapin::runtime::default_runtime()?);
    let connection = Connection::connect_uri_with_config(uri, properties, tls, runtime).await?;
    act(connection.create_channel().await?).await?;
    Ok(connection.close(200, "OK".into()).await?)
}
