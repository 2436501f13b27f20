//! Server URLs, whose options must all be known and whose secrets must never be shown.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::Url;

use crate::{Error, Result};

/// `url` without its password, and without the value of any option that may be a secret.
///
/// It works on the text, so that a URL that does not parse is safe to show too.
pub fn redact(url: &str) -> String {
    let scheme_end = url.find("://").filter(|&at| !url[..at].contains([':', '=']));
    let (scheme, rest) = url.split_at(scheme_end.map_or(0, |at| at + 3));
    // Settings outside a query, as in `host=db password=x`, follow no rule that is known here.
    let setting = rest.find('=').filter(|&at| !rest[..at].contains('?') && is_secret(rest));
    if let Some(end) = setting.and_then(|_| rest.find([':', '='])) {
        return format!("{scheme}{}***", &rest[..=end]);
    }
    // A password may hold any character unescaped, so everything up to the last `@` is suspect.
    let (user, rest) = match rest.rsplit_once('@') {
        Some((credentials, _)) if credentials.contains('?') && credentials.contains('=') => {
            let end = credentials.find([':', '?']).unwrap_or_default();
            return format!("{scheme}{}***", &credentials[..end]);
        }
        Some((credentials, rest)) => match credentials.split_once(':') {
            Some((user, _)) => (format!("{user}:***@"), rest),
            None => (format!("{credentials}@"), rest),
        },
        None => (String::new(), rest),
    };
    let Some((place, query)) = rest.split_once('?') else { return format!("{scheme}{user}{rest}") };
    let options = query.split('&').map(|option| match option.split_once('=') {
        Some((name, value)) if is_secret(name) || decode(value).contains('@') => format!("{name}=***"),
        _ => option.to_owned(),
    });
    format!("{scheme}{user}{place}?{}", options.collect::<Vec<_>>().join("&"))
}

fn is_secret(option: &str) -> bool {
    let option = decode(option).to_ascii_lowercase();
    ["pass", "pwd", "secret", "token", "key", "jaas"].iter().any(|word| option.contains(word))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// A parsed `scheme://user:password@host:port,host:port/path?option=value`. It prints redacted.
#[derive(Clone)]
pub struct ServerUrl {
    /// The scheme, in lower case.
    pub scheme: String,
    /// The user, decoded.
    pub user: Option<String>,
    /// The password, decoded.
    pub password: Option<String>,
    /// Each `host` or `host:port`, as written.
    pub hosts: Vec<String>,
    /// The path without its first slash, decoded.
    pub path: String,
    options: BTreeMap<String, String>,
    shown: String,
}

impl ServerUrl {
    /// Removes an option and parses its value.
    pub fn take<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let parsed = self.options.remove(name).map(|value| value.parse()).transpose();
        parsed.map_err(|_| Error::invalid(format!("{self}: the option `{name}` has a wrong value")))
    }

    /// Removes all options that are left.
    pub fn take_rest(&mut self) -> BTreeMap<String, String> {
        std::mem::take(&mut self.options)
    }

    /// Fails if an option is left, so that a misspelt one is not ignored. `known` is for the message.
    pub fn refuse_rest(&self, known: &[&str]) -> Result<()> {
        self.options.keys().next().map_or(Ok(()), |name| {
            // What looks like an option may be the end of a password with a `?` in it.
            let name = if self.shown.contains(name) { name } else { "***" };
            let known = [&["namespace"], known].concat().join(", ");
            Err(Error::invalid(format!("{self}: unknown option `{name}`; the options are {known}")))
        })
    }
}

impl FromStr for ServerUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let shown = redact(text);
        let invalid = |why: &str| Error::invalid(format!("{shown:?} is not a server URL: {why}"));
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(|| invalid("it has no `scheme://`"))?;
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        // `Url` takes one host, so each is checked apart from the rest.
        let hosts: Vec<String> = hosts.split(',').filter(|host| !host.is_empty()).map(Into::into).collect();
        let parse = |url: String| Url::parse(&url).map_err(|cause| invalid(&cause.to_string()));
        hosts.iter().try_for_each(|host| parse(format!("x://{host}")).map(drop))?;
        let url = parse(format!("x://{credentials}@host{rest}"))?;
        if url.fragment().is_some() || url.path().contains('@') {
            return Err(invalid("write `#`, `/`, `?` and `@` in a password as %23, %2F, %3F and %40"));
        }
        let options = url.query().unwrap_or_default().split('&').filter(|option| !option.is_empty());
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            user: Some(decode(url.username())).filter(|user| !user.is_empty()),
            password: url.password().map(decode),
            hosts,
            path: decode(url.path().strip_prefix('/').unwrap_or_default()),
            options: options
                .map(|option| option.split_once('=').unwrap_or((option, "")))
                .map(|(name, value)| (decode(name), decode(value)))
                .collect(),
            shown,
        })
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

impl fmt::Debug for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
