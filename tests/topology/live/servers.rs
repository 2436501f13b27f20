//! The shared servers, private ones that a test may kill, and a network that it may cut.

use std::net::SocketAddr;
use std::process::Command;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::support::background;

/// Nothing else uses this set of ports.
const PRIVATE_INSTANCE: &str = "7";

pub(super) fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

pub(super) fn url_variable(server: &str) -> String {
    format!("ONCEQ_{}_URL", server.to_uppercase())
}

/// A server of one test's own. Dropped, it is stopped and its data deleted.
pub(super) struct Private {
    name: &'static str,
    pub(super) url: String,
    _turn: MutexGuard<'static, ()>,
}

impl Private {
    pub(super) async fn start(name: &'static str) -> Self {
        static TURNS: [Mutex<()>; 3] = [const { Mutex::const_new(()) }; 3];
        assert_ne!(
            setting("ONCEQ_INSTANCE"),
            PRIVATE_INSTANCE,
            "these tests kill that instance: use another"
        );
        let _turn =
            TURNS[["rabbit", "kafka", "sqs"].iter().position(|known| *known == name).unwrap()].lock().await;
        let export = format!("export {}=", url_variable(name));
        let url =
            brokers(&["env"]).lines().find_map(|line| Some(line.strip_prefix(&export)?.replace('\'', "")));
        let server = Self { name, url: url.unwrap(), _turn };
        server.run("up").await;
        server
    }

    pub(super) async fn run(&self, command: &'static str) {
        let name = self.name;
        tokio::task::spawn_blocking(move || brokers(&[command, name])).await.unwrap();
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let _ = std::panic::catch_unwind(|| brokers(&["wipe", self.name]));
    }
}

fn brokers(arguments: &[&str]) -> String {
    let mut script = Command::new(setting("ONCEQ_BROKERS"));
    let output = script.args(arguments).env("ONCEQ_INSTANCE", PRIVATE_INSTANCE).output().unwrap();
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A loopback proxy before the SQS emulator, which forgets its messages at a restart.
pub(super) struct Network {
    pub(super) url: String,
    pub(super) is_cut: watch::Sender<bool>,
    _accepting: AbortOnDropHandle<()>,
}

impl Network {
    pub(super) async fn before(url: &str) -> Self {
        let (start, endpoint) = url.split_once("http://").unwrap();
        let server: SocketAddr = endpoint.parse().unwrap();
        let (listener, (is_cut, cut)) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::channel(false));
        let url = format!("{start}http://{}", listener.local_addr().unwrap());
        let _accepting = background(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut cut = cut.clone();
                let carry = async move {
                    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
                };
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = cut.wait_for(|is_cut| *is_cut) => {}
                        _ = carry => {}
                    }
                });
            }
        });
        Self { url, is_cut, _accepting }
    }
}
