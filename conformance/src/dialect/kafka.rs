//! Kafka, by a plain client.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use onceq::backend::ServerUrl;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, ResourceSpecifier};
use rdkafka::client::DefaultClientContext;
use tokio::task::spawn_blocking;

use crate::scenario::not_run;

const PATIENCE: Duration = Duration::from_secs(30);

/// Keys, each with its partition out of 8 by `BuiltInPartitioner.partitionForKey` of the Java client 4.4.0.
pub(crate) const JAVA_PARTITIONS: [(&str, usize); 8] = [
    ("a", 4),
    ("ab", 2),
    ("abc", 3),
    ("abcde", 5),
    ("invoice-417", 2),
    ("größe", 4),
    ("😀", 1),
    ("0f8fad5b-d9cb-469f-a165-70867728950e", 5),
];

/// The name by which the cluster's one broker tells clients to reach it.
pub(super) async fn advertised_host(url: &str, port: u16) -> Result<String> {
    let admin = admin(url)?;
    let brokers = spawn_blocking(move || {
        let metadata = admin.inner().fetch_metadata(None, PATIENCE)?;
        anyhow::Ok(metadata.brokers().iter().map(|it| (it.host().to_owned(), it.port())).collect::<Vec<_>>())
    });
    let is_local =
        |host: &str| host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    match &brokers.await??[..] {
        [(host, advertised)] if is_local(host) && *advertised == i32::from(port) => Ok(host.clone()),
        _ => not_run("Kafka's clients go round a proxy unless its one broker advertises a loopback address"),
    }
}

/// Where each partition of a topic ends.
pub(crate) async fn ends(url: &str, topic: String) -> Result<Vec<i64>> {
    let admin = admin(url)?;
    let ends = spawn_blocking(move || {
        let metadata = admin.inner().fetch_metadata(Some(&topic), PATIENCE)?;
        let partitions = metadata.topics().iter().map(|topic| topic.partitions().len() as i32).sum();
        (0..partitions).map(|at| Ok(admin.inner().fetch_watermarks(&topic, at, PATIENCE)?.1)).collect()
    });
    ends.await?
}

/// Gives a topic an expiry, and returns the name of that setting.
pub(crate) async fn drift(url: &str, topic: &str) -> Result<&'static str> {
    let (admin, options) = (admin(url)?, AdminOptions::new());
    let change = [AlterConfig::new(ResourceSpecifier::Topic(topic)).set("retention.ms", "86400000")];
    for result in admin.alter_configs(&change, &options).await? {
        result.map_err(|(_, code)| anyhow!("cannot change {topic}: {code}"))?;
    }
    Ok("retention.ms")
}

fn admin(url: &str) -> Result<AdminClient<DefaultClientContext>> {
    let url: ServerUrl = url.parse()?;
    if url.scheme != "kafka" || url.user.is_some() {
        return not_run("it takes a plain Kafka client, which the suite opens only without TLS and SASL");
    }
    Ok(ClientConfig::new().set("bootstrap.servers", url.hosts.join(",")).create()?)
}
