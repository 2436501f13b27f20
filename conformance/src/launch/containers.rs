//! Servers in testcontainers, on loopback ports that stay the same through a kill and a start.

use std::fmt;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures_util::StreamExt;
use testcontainers::bollard::Docker;
use testcontainers::bollard::query_parameters::LogsOptionsBuilder;
use testcontainers::core::IntoContainerPort;
use testcontainers::core::client::docker_client_instance;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use super::broker::target_at;
use super::server::{Server, answers};
use crate::{Control, Launcher, Target};

const STARTUP: Duration = Duration::from_secs(180);

/// Below the ports of outgoing connections, one of which could otherwise take a dead server's place.
const PORTS: Range<usize> = 26_000..32_000;

/// It is removed when it is dropped.
pub(super) type Container = ContainerAsync<GenericImage>;

pub(super) struct Engine {
    docker: Docker,
    next_port: AtomicUsize,
}

impl Engine {
    /// `None` unless a Docker engine answers.
    pub(super) async fn connect() -> Option<Self> {
        let ping = async {
            let docker = docker_client_instance().await.ok()?;
            docker.ping().await.ok().map(|_| docker)
        };
        let docker = timeout(Duration::from_secs(10), ping).await.ok()??;
        Some(Self { docker, next_port: fastrand::usize(PORTS).into() })
    }

    /// Returns once the server answers.
    pub(super) async fn start(&self, server: Server, restart: bool) -> Result<(Target, Container)> {
        let (ports, password) = ([self.free_port()?, self.free_port()?], Uuid::new_v4().simple().to_string());
        let mut request = server.container(&password, ports[0])?;
        for (outside, inside) in ports.into_iter().zip(server.container_ports()) {
            request = request.with_mapped_port(outside, inside.tcp());
        }
        let request = request.with_startup_timeout(STARTUP).with_host_config_modifier(|config| {
            let bindings = config.port_bindings.iter_mut().flat_map(|ports| ports.values_mut().flatten());
            bindings.flatten().for_each(|binding| binding.host_ip = Some(Ipv4Addr::LOCALHOST.to_string()));
        });
        let container = request.start().await?;

        let target = target_at(&server.loopback_url(&format!("onceq:{password}"), ports));
        let (docker, id, url) = (self.docker.clone(), container.id().into(), target.url.clone());
        let control = ContainerControl { docker, id, url, server };
        control.ready().await?;
        let target = Target {
            launcher: Launcher::Testcontainers,
            server: Some(server.image()),
            control: restart.then(|| Arc::new(control) as _),
            ..target
        };
        Ok((target, container))
    }

    /// Docker would choose another port at each start, and Kafka must know its port beforehand.
    fn free_port(&self) -> Result<u16> {
        let candidates = PORTS.map(|_| PORTS.start + self.next_port.fetch_add(1, Relaxed) % PORTS.len());
        let mut candidates = candidates.filter_map(|port| u16::try_from(port).ok());
        candidates
            .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
            .context("no port is free")
    }
}

/// It does not own the container, so that a scenario that lingers cannot keep it alive.
struct ContainerControl {
    docker: Docker,
    id: String,
    url: String,
    server: Server,
}

impl ContainerControl {
    async fn is_running(&self) -> Result<bool> {
        let state = self.docker.inspect_container(&self.id, None).await?.state;
        Ok(state.and_then(|state| state.running).unwrap_or_default())
    }

    /// The ready line of an earlier start is still in the log, so this asks the server itself.
    async fn ready(&self) -> Result<()> {
        let deadline = Instant::now() + STARTUP;
        while let Err(error) = answers(&self.url).await {
            if Instant::now() > deadline || !self.is_running().await? {
                bail!("{error}. Its log ends: {}", self.last_words().await);
            }
            sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    }

    async fn last_words(&self) -> String {
        let options = LogsOptionsBuilder::new().stdout(true).stderr(true).tail("5").build();
        let lines = self.docker.logs(&self.id, Some(options));
        lines.filter_map(async |line| Some(line.ok()?.to_string())).collect().await
    }
}

#[async_trait]
impl Control for ContainerControl {
    async fn kill(&self) -> Result<()> {
        self.docker.kill_container(&self.id, None).await?;
        // Until Docker has seen the exit, it takes a start for a repeat and ignores it.
        while self.is_running().await? {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    async fn start(&self) -> Result<()> {
        self.docker.start_container(&self.id, None).await?;
        self.ready().await
    }

    fn is_durable(&self) -> bool {
        self.server.is_durable()
    }
}

impl fmt::Debug for ContainerControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContainerControl").field("id", &self.id).finish_non_exhaustive()
    }
}
