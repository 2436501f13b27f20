//! Reads a broker URL, and the certificate files that it names.

use std::fmt;
use std::num::{NonZeroU16, NonZeroUsize};

use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::uri::{AMQPAuthority, AMQPQueryString, AMQPScheme, AMQPUri, AMQPUserInfo, SASLMechanism};
use onceq_core::backend::ServerUrl;
use onceq_core::{Error, Message, Result};
use url::Url;

use crate::layout::Profile;

const OPTIONS: &[&str] = &[
    "management",
    "profile",
    "heartbeat",
    "max_message_bytes",
    "cacertfile",
    "certfile",
    "keyfile",
    "auth_mechanism",
];
/// Either side gives up after about two of these.
const HEARTBEAT_SECONDS: u16 = 10;
/// RabbitMQ 4's default `max_message_size`. AMQP cannot ask for it.
const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(crate) struct Settings {
    /// Prints without its secrets.
    pub url: ServerUrl,
    /// At least one.
    pub nodes: Vec<AMQPUri>,
    pub user: AMQPUserInfo,
    pub vhost: String,
    pub tls: OwnedTLSConfig,
    pub management: Option<Url>,
    pub profile: Profile,
    pub max_message_bytes: usize,
}

impl Settings {
    pub(crate) fn parse(mut url: ServerUrl) -> Result<Self> {
        let management: Option<Url> = url.take("management")?;
        let profile: Option<String> = url.take("profile")?;
        let heartbeat = url.take("heartbeat")?.map_or(HEARTBEAT_SECONDS, NonZeroU16::get);
        let max_message_bytes = url.take("max_message_bytes")?.map_or(MAX_MESSAGE_BYTES, NonZeroUsize::get);
        let mechanism: Option<String> = url.take("auth_mechanism")?;
        let ca = read_pem(&mut url, "cacertfile", "CERTIFICATE")?;
        let certificate = read_pem(&mut url, "certfile", "CERTIFICATE")?;
        let key = read_pem(&mut url, "keyfile", "PRIVATE KEY")?;
        url.refuse_rest(OPTIONS)?;

        let invalid = |why: &str| Error::invalid(format!("{url}: {why}"));
        let profile = match profile.as_deref() {
            None | Some("quorum") => Profile::Quorum,
            Some("classic") => Profile::Classic,
            _ => return Err(invalid("`profile` is `quorum` or `classic`")),
        };
        let identity = match (certificate, key) {
            (Some(pem), Some(key)) => Some(OwnedIdentity::PKCS8 { pem: pem.into(), key: key.into() }),
            (None, None) => None,
            _ => return Err(invalid("`certfile` and `keyfile` go together")),
        };
        let (scheme, default_port) = match url.scheme.as_str() {
            "amqps" => (AMQPScheme::AMQPS, 5671),
            "amqp" if ca.is_none() && identity.is_none() => (AMQPScheme::AMQP, 5672),
            "amqp" => return Err(invalid("amqp:// is not encrypted; use amqps:// with certificates")),
            _ => return Err(invalid("a RabbitMQ URL starts with amqp:// or amqps://")),
        };
        let auth_mechanism = match mechanism.as_deref() {
            None | Some("plain") => None,
            Some("external") if identity.is_some() => Some(SASLMechanism::External),
            _ => return Err(invalid("`auth_mechanism` is `plain`, or `external` with a `certfile`")),
        };
        if management
            .as_ref()
            .is_some_and(|base| !matches!(base.scheme(), "http" | "https") || base.authority().contains('@'))
        {
            return Err(invalid("`management` is an http:// or https:// URL with no credentials of its own"));
        }
        if url.hosts.is_empty() {
            return Err(invalid("it names no host"));
        }
        let vhost = if url.path.is_empty() { "/".to_owned() } else { url.path.clone() };
        if vhost.len() > Message::MAX_NAME_BYTES || vhost.contains('\0') {
            return Err(invalid("a virtual host has up to 255 bytes and no NUL"));
        }

        let or_guest = |given: &Option<String>| given.clone().unwrap_or_else(|| "guest".into());
        let user = AMQPUserInfo { username: or_guest(&url.user), password: or_guest(&url.password) };
        let node = |host: &String| {
            let place = Url::parse(&format!("amqp://{host}")).map_err(|cause| invalid(&cause.to_string()))?;
            Ok(AMQPUri {
                scheme: scheme.clone(),
                authority: AMQPAuthority {
                    userinfo: user.clone(),
                    host: place.host_str().unwrap_or_default().trim_matches(['[', ']']).into(),
                    port: place.port().unwrap_or(default_port),
                },
                vhost: vhost.clone(),
                query: AMQPQueryString { heartbeat: Some(heartbeat), auth_mechanism, ..Default::default() },
            })
        };
        let nodes = url.hosts.iter().map(node).collect::<Result<_>>()?;
        let tls = OwnedTLSConfig { identity, cert_chain: ca };
        Ok(Self { url, nodes, user, vhost, tls, management, profile, max_message_bytes })
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}

fn read_pem(url: &mut ServerUrl, option: &str, label: &str) -> Result<Option<String>> {
    let Some(path) = url.take::<String>(option)? else { return Ok(None) };
    let text = std::fs::read_to_string(path)
        .map_err(|cause| Error::invalid(format!("{url}: cannot read `{option}` as PEM")).caused_by(cause))?;
    if !text.contains(&format!("{label}-----")) {
        return Err(Error::invalid(format!("{url}: `{option}` holds no {label} in PEM form")));
    }
    Ok(Some(text))
}
