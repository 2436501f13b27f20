//! The servers of `scripts/brokers`: where they listen, whether a server is really one of them, and restarts.

use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use onceq::{Error, ErrorKind};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::server::{Server, setting};
use crate::Control;

/// The script of the checkout that this was built from. It may be gone.
const BUILT_BESIDE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/brokers");

pub(super) struct Script {
    instance: u16,
    /// Without it the ports are still known, but not who listens there.
    path: Option<PathBuf>,
    /// Whether `ONCEQ_BROKERS` named it, which is the leave to restart its servers.
    named: bool,
    /// What `scripts/brokers env` printed.
    exports: String,
}

impl Script {
    pub(super) async fn locate() -> onceq::Result<Self> {
        let instance = setting("ONCEQ_INSTANCE").map_or(Some(0), |text| text.parse().ok());
        let Some(instance @ 0..=9) = instance else {
            return Err(Error::new(ErrorKind::Invalid, "ONCEQ_INSTANCE must be 0 to 9"));
        };
        let named = setting("ONCEQ_BROKERS").map(PathBuf::from);
        // Someone else may have made a file where a deleted checkout used to be.
        let own =
            |path: &Path| path.metadata().is_ok_and(|file| file.uid() == rustix::process::geteuid().as_raw());
        let path = named.clone().or_else(|| own(BUILT_BESIDE.as_ref()).then(|| BUILT_BESIDE.into()));
        let exports = match &path {
            Some(path) => run(path, &["env"]).await.unwrap_or_default(),
            None => String::new(),
        };
        Ok(Self { instance, path, named: named.is_some(), exports })
    }

    fn ports(&self, server: Server) -> [u16; 2] {
        let ports = match server {
            Server::Rabbit => [5672, 15672],
            Server::Kafka => [9092; 2],
            Server::Sqs => [9324; 2],
            Server::Postgres => [15432; 2],
        };
        ports.map(|port| port + 10 * self.instance)
    }

    /// The URL that the script gives this server.
    pub(super) fn url(&self, server: Server) -> String {
        let login = if server == Server::Rabbit { "guest:guest" } else { "onceq:onceq" };
        server.loopback_url(login, self.ports(server))
    }

    pub(super) async fn listens(&self, server: Server) -> bool {
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.ports(server)[0])).await.is_ok()
    }

    pub(super) fn how_to_start(&self, server: Server) -> String {
        let command = format!("scripts/brokers up {}", server.name());
        if self.instance == 0 { command } else { format!("ONCEQ_INSTANCE={} {command}", self.instance) }
    }

    /// The server's name and version, if the script itself runs the server at `url`.
    pub(super) async fn vouch(&self, server: Server, url: &str) -> Option<String> {
        let path = self.path.as_ref().filter(|_| self.exports(server, url))?;
        // It prints `kafka: up, Kafka 4.4.0, port 9092, pid 1`, and fails unless that process is its own.
        let status = run(path, &["status", server.name()]).await.ok()?;
        status.split(", ").nth(1).map(Into::into)
    }

    fn exports(&self, server: Server, url: &str) -> bool {
        let export = format!("export {}='{url}'", server.variable("URL"));
        self.exports.lines().any(|line| line == export)
    }

    /// Power over a server that it has [vouched](Self::vouch) for.
    pub(super) fn control(&self, server: Server) -> Option<ScriptControl> {
        let path = self.path.clone().filter(|_| self.named)?;
        Some(ScriptControl { path, server, dead: Mutex::new(false) })
    }
}

#[derive(Debug)]
pub(super) struct ScriptControl {
    path: PathBuf,
    server: Server,
    dead: Mutex<bool>,
}

impl ScriptControl {
    /// Starts the server if a scenario killed it and was then cut short.
    pub(super) async fn restore(&self) -> anyhow::Result<()> {
        let dead = *self.dead.lock().await;
        if dead { self.start().await } else { Ok(()) }
    }
}

#[async_trait]
impl Control for ScriptControl {
    async fn kill(&self) -> anyhow::Result<()> {
        let mut dead = self.dead.lock().await;
        *dead = true;
        run(&self.path, &["kill", self.server.name()]).await.map(drop)
    }

    async fn start(&self) -> anyhow::Result<()> {
        let mut dead = self.dead.lock().await;
        run(&self.path, &["up", self.server.name()]).await?;
        *dead = false;
        Ok(())
    }

    fn is_durable(&self) -> bool {
        self.server.is_durable()
    }
}

async fn run(script: &Path, arguments: &[&str]) -> anyhow::Result<String> {
    let doing = format!("scripts/brokers {}", arguments.join(" "));
    // In a group of its own, Ctrl-C cannot stop it halfway through a kill.
    let output = Command::new(script).args(arguments).stdin(Stdio::null()).process_group(0).output().await;
    let output = output.with_context(|| format!("cannot run {doing}"))?;
    ensure!(output.status.success(), "{doing} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_urls_are_the_ones_that_the_script_prints() {
        for instance in [0, 8] {
            let mut command = Command::new(BUILT_BESIDE);
            let output =
                command.arg("env").env("ONCEQ_INSTANCE", instance.to_string()).output().await.unwrap();
            let exports = String::from_utf8(output.stdout).unwrap();
            let script = Script { instance, path: Some(BUILT_BESIDE.into()), named: false, exports };
            for server in [Server::Rabbit, Server::Kafka, Server::Sqs, Server::Postgres] {
                assert!(script.exports(server, &script.url(server)), "{server:?} in {}", script.exports);
                assert!(script.control(server).is_none(), "nobody allowed a restart");
            }
            assert_eq!(script.vouch(Server::Kafka, "kafka://127.0.0.1:1").await, None);
        }
    }
}
