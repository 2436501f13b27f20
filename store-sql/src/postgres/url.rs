//! Reads a store's URL: onceq's own options, sqlx's, and a safe default for TLS.

use std::net::IpAddr;

use onceq_core::backend::ServerUrl;
use onceq_core::{Error, Result};
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use super::pool::MIN_CONNECTIONS;

const OURS: [&str; 2] = ["schema", "connections"];
const FILES: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];
/// sqlx would ignore any other option, and log its value.
const THEIRS: [&str; 10] = [
    "sslmode",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
    "statement-cache-capacity",
];

pub(super) struct Settings {
    pub(super) options: PgConnectOptions,
    pub(super) schema: String,
    pub(super) connections: u32,
}

pub(super) fn parse(text: &str) -> Result<Settings> {
    let mut url: ServerUrl = text.parse()?;
    let (schema, connections) = (url.take("schema")?, url.take("connections")?.unwrap_or(20));
    let rest = url.take_rest();
    let invalid = |why: String| Error::invalid(format!("{url}: {why}"));
    if !matches!(&*url.scheme, "postgres" | "postgresql") {
        return Err(invalid("a Postgres URL begins with postgres://".into()));
    }
    if !(MIN_CONNECTIONS..=10_000).contains(&connections) {
        return Err(invalid(format!("`connections` must be from {MIN_CONNECTIONS} to 10000")));
    }
    for (name, value) in &rest {
        if FILES.contains(&&**name) {
            std::fs::File::open(value).map_err(|cause| invalid(format!("cannot read `{name}`: {cause}")))?;
        } else if !THEIRS.contains(&&**name) {
            let known = [&OURS[..], &FILES, &THEIRS].concat().join(", ");
            return Err(invalid(format!("unknown option `{name}`; the options are {known}")));
        }
    }

    let (place, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
    let theirs =
        query.split('&').filter(|option| !OURS.contains(&option.split('=').next().unwrap_or_default()));
    // sqlx would read a plus as a space, which libpq does not.
    let theirs = theirs.collect::<Vec<_>>().join("&").replace('+', "%2B");
    let mut options: PgConnectOptions =
        format!("{place}?{theirs}").parse().map_err(|cause: sqlx::Error| invalid(cause.to_string()))?;

    let address = rest.get("hostaddr").cloned().or_else(|| std::env::var("PGHOSTADDR").ok());
    let local = is_local(options.get_host()) && address.as_deref().is_none_or(is_local);
    if !rest.contains_key("sslmode") && !local && options.get_socket().is_none() {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    Ok(Settings { options, schema: schema.unwrap_or_else(|| "onceq".into()), connections })
}

fn is_local(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.starts_with('/')
        || host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|ip| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_server_goes_unverified_by_default() {
        let verified =
            |url: &&str| matches!(parse(url).unwrap().options.get_ssl_mode(), PgSslMode::VerifyFull);
        let remote = [
            "postgres://db.example/app",
            "postgres://192.0.2.1/app",
            "postgres://localhost.example/app",
            "postgres://localhost/app?host=db.example",
            "postgres://localhost/app?hostaddr=192.0.2.1",
        ];
        let local_or_chosen = [
            "postgres://localhost/app",
            "postgres://127.0.0.2/app",
            "postgres://[::1]/app",
            "postgres:///app?host=/run/postgresql",
            "postgres://%2Frun%2Fpostgresql/app",
            "postgres://db.example/app?sslmode=require",
        ];
        assert_eq!(remote.iter().find(|url| !verified(url)), None);
        assert_eq!(local_or_chosen.into_iter().find(verified), None);
    }
}
