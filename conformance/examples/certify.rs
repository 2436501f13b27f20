//! Runs the suite on one backend, as its author would: `certify URL [TEXT]`, for the scenarios whose name
//! holds TEXT. `ONCEQ_POSTGRES_URL` adds Postgres, and `FULL=1` the slow faults.

use std::env;

use onceq_conformance::{Suite, Target, certify};

fn main() -> anyhow::Result<()> {
    let filter = env::var("RUST_LOG").unwrap_or_else(|_| "off".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    let url = env::args().nth(1).unwrap_or_else(|| "memory://".into());
    let mut suite = Suite::new()
        // Your own function from a URL to an `Arc<dyn Backend>` goes here.
        .connector(onceq::connect_backend)
        .only(&env::args().nth(2).unwrap_or_default())
        .full(env::var_os("FULL").is_some());
    if let Ok(postgres) = env::var("ONCEQ_POSTGRES_URL") {
        suite = suite.postgres(postgres);
    }
    certify(suite, Target::at("mine", url)).map(drop)
}
