//! A client of RabbitMQ's HTTP API, for what AMQP cannot tell: arguments, policies, bindings and
//! unacknowledged messages.

use std::fmt;

use lapin::tcp::OwnedIdentity;
use lapin::uri::AMQPUserInfo;
use onceq_core::backend::ServerUrl;
use onceq_core::{Error, ErrorKind, Result};
use reqwest::{Certificate, Client, Identity, Method, RequestBuilder, Response, redirect};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};
use url::Url;

use crate::failure::{PATIENCE, found};
use crate::settings::Settings;

const COLUMNS: &str =
    "name,type,durable,auto_delete,arguments,effective_policy_definition,messages,messages_ready";

/// The Management API of one virtual host. It carries no messages.
#[derive(Clone)]
pub struct Management {
    client: Client,
    base: Url,
    user: AMQPUserInfo,
    vhost: String,
}

/// A queue as the Management API describes it. The counts are some seconds old, and absent at first.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The queue's name.
    pub name: String,
    /// `quorum`, `classic` or `stream`.
    #[serde(rename = "type")]
    pub queue_type: String,
    /// Whether it survives a restart.
    pub durable: bool,
    /// Whether it goes when its last consumer does.
    pub auto_delete: bool,
    /// What it was declared with, such as `x-message-ttl`.
    #[serde(default, deserialize_with = "object")]
    pub arguments: Map<String, Value>,
    /// What policies and operator policies set, such as `message-ttl`.
    #[serde(default, deserialize_with = "object", rename = "effective_policy_definition")]
    pub policy: Map<String, Value>,
    /// All messages, delivered or not.
    pub messages: Option<u64>,
    /// Messages that wait for a consumer.
    pub messages_ready: Option<u64>,
    /// Its consumers, standing by or active. Only [`Management::queue`] counts them.
    #[serde(default, deserialize_with = "length", rename = "consumer_details")]
    pub consumers: Option<u64>,
}

/// A route from an exchange.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// The name of the queue or exchange that it leads to.
    pub destination: String,
    /// `queue` or `exchange`.
    pub destination_type: String,
    /// The key that it matches.
    pub routing_key: String,
    properties_key: String,
}

impl Management {
    /// A client from a broker URL that has the option `management`. It makes no request.
    pub fn new(url: ServerUrl) -> Result<Self> {
        let settings = Settings::parse(url)?;
        Self::from_settings(&settings)?.ok_or_else(|| {
            Error::invalid(format!("{}: add the option `management=http://HOST:15672`", settings.url))
        })
    }

    pub(crate) fn from_settings(settings: &Settings) -> Result<Option<Self>> {
        let Some(base) = settings.management.clone() else { return Ok(None) };
        let build = || {
            // The credentials go to the named server and nowhere else, as they do over AMQP.
            let client = Client::builder().timeout(PATIENCE).no_proxy().redirect(redirect::Policy::none());
            // The server closes idle connections within seconds, and a request that meets that moment fails.
            let mut client = client.pool_max_idle_per_host(0);
            if base.scheme() == "http" {
                // Loading the system's roots is slow, and fails where there are none.
                return client.tls_certs_only([]).build();
            }
            if let Some(pem) = &settings.tls.cert_chain {
                client = client.tls_certs_merge(Certificate::from_pem_bundle(pem.as_bytes())?);
            }
            if let Some(OwnedIdentity::PKCS8 { pem, key }) = &settings.tls.identity {
                client = client.identity(Identity::from_pem(&[pem, &b"\n"[..], key].concat())?);
            }
            client.build()
        };
        let client = build().map_err(|cause| {
            Error::invalid(format!("{}: cannot use the certificates", settings.url)).caused_by(cause)
        })?;
        Ok(Some(Self { client, base, user: settings.user.clone(), vhost: settings.vhost.clone() }))
    }

    /// The server's version, such as `4.2.5`.
    pub async fn version(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Overview {
            rabbitmq_version: String,
        }
        let request = self.request(Method::GET, &["overview"])?.query(&[("disable_stats", "true")]);
        Ok(self.read::<Overview>(request).await?.rabbitmq_version)
    }

    /// Declares a durable queue with a JSON object of arguments. If one with other arguments exists,
    /// that is [`ErrorKind::Refused`].
    pub async fn create_queue(&self, name: &str, arguments: &Value) -> Result<()> {
        let request = self.request(Method::PUT, &["queues", &self.vhost, name])?;
        self.send(request.json(&json!({ "durable": true, "arguments": arguments }))).await.map(drop)
    }

    /// Deletes a queue with whatever it holds. A missing one is no error.
    pub async fn delete_queue(&self, name: &str) -> Result<()> {
        self.delete(&["queues", &self.vhost, name]).await
    }

    /// Declares a durable direct exchange.
    pub async fn create_exchange(&self, name: &str) -> Result<()> {
        let request = self.request(Method::PUT, &["exchanges", &self.vhost, name])?;
        self.send(request.json(&json!({ "type": "direct", "durable": true }))).await.map(drop)
    }

    /// Deletes an exchange and its bindings. A missing one is no error.
    pub async fn delete_exchange(&self, name: &str) -> Result<()> {
        self.delete(&["exchanges", &self.vhost, name]).await
    }

    /// Routes what `exchange` gets under `routing_key` to `queue`.
    pub async fn bind(&self, exchange: &str, queue: &str, routing_key: &str) -> Result<()> {
        let request = self.request(Method::POST, &["bindings", &self.vhost, "e", exchange, "q", queue])?;
        self.send(request.json(&json!({ "routing_key": routing_key }))).await.map(drop)
    }

    /// The reverse of [`Management::bind`]. A missing binding is no error.
    pub async fn unbind(&self, exchange: &str, queue: &str, routing_key: &str) -> Result<()> {
        let between = ["bindings", &self.vhost, "e", exchange, "q", queue];
        let bindings: Option<Vec<Binding>> = found(self.read(self.request(Method::GET, &between)?).await)?;
        for binding in bindings.iter().flatten().filter(|binding| binding.routing_key == routing_key) {
            self.delete(&[&between[..], &[&binding.properties_key]].concat()).await?;
        }
        Ok(())
    }

    /// The bindings of an exchange, or `None` if there is no such exchange.
    pub async fn bindings(&self, exchange: &str) -> Result<Option<Vec<Binding>>> {
        let path = ["exchanges", &self.vhost, exchange, "bindings", "source"];
        // The listing of a missing exchange is merely empty.
        let itself = self.request(Method::GET, &path[..3])?.query(&[("disable_stats", "true")]);
        if found(self.send(itself).await)?.is_none() {
            return Ok(None);
        }
        found(self.read(self.request(Method::GET, &path)?).await)
    }

    /// One queue, if it exists.
    pub async fn queue(&self, name: &str) -> Result<Option<QueueInfo>> {
        found(self.read(self.request(Method::GET, &["queues", &self.vhost, name])?).await)
    }

    /// All queues of the virtual host, in one request.
    pub async fn queues(&self) -> Result<Vec<QueueInfo>> {
        self.read(self.request(Method::GET, &["queues", &self.vhost])?.query(&[("columns", COLUMNS)])).await
    }

    fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        // A URL would drop these, and the request would reach something else.
        if let Some(name) = path.iter().find(|name| matches!(**name, "" | "." | "..")) {
            return Err(Error::invalid(format!("the Management API cannot address the name {name:?}")));
        }
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("api").extend(path);
        }
        Ok(self.client.request(method, url).basic_auth(&self.user.username, Some(&self.user.password)))
    }

    async fn delete(&self, path: &[&str]) -> Result<()> {
        found(self.send(self.request(Method::DELETE, path)?).await).map(drop)
    }

    async fn read<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.send(request).await?.json().await.map_err(|cause| {
            Error::unavailable("cannot read the answer of RabbitMQ's Management API").caused_by(cause)
        })
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|cause| {
            Error::unavailable("no answer from RabbitMQ's Management API").caused_by(cause)
        })?;
        let status = response.status();
        let kind = match status.as_u16() {
            200..300 => return Ok(response),
            401 | 403 => ErrorKind::Denied,
            404 => ErrorKind::NotFound,
            300..500 => ErrorKind::Refused,
            _ => ErrorKind::Unavailable,
        };
        let path = response.url().path().to_owned();
        let body: Value = response.json().await.unwrap_or_default();
        let reason = body["reason"].as_str().map(|reason| format!(": {reason:?}")).unwrap_or_default();
        Err(Error::new(kind, format!("RabbitMQ's Management API answered {status} for {path}{reason}")))
    }
}

impl fmt::Debug for Management {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = self.base.origin().ascii_serialization();
        f.debug_struct("Management").field("server", &server).field("vhost", &self.vhost).finish()
    }
}

/// RabbitMQ writes an empty object as `[]` in places.
fn object<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Map<String, Value>, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::Object(object) => object,
        _ => Map::new(),
    })
}

fn length<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    Ok(Some(Vec::<IgnoredAny>::deserialize(deserializer)?.len() as u64))
}
