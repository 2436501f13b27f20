//! Where a worker lives: in a process, which takes real signals, or in a thread with a runtime of its
//! own, which is frozen by not being driven and killed by being dropped.

use std::io::{self, BufRead, Write};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{self, Pid};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::{Brief, Kit, Order, Report, serve};
use crate::Connector;

const WORKER_VARIABLE: &str = "ONCEQ_CONFORMANCE_WORKER";
/// How long a killed thread waits for a client's blocking calls.
const THREAD_END: Duration = Duration::from_secs(10);

/// Without this, running the program again would run the suite again.
static SERVES_WORKERS: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    Freeze,
    Thaw,
}

/// The suite's end of a worker. Dropped, it kills the worker.
pub(crate) struct Host {
    pub orders: UnboundedSender<Order>,
    pub reports: UnboundedReceiver<Report>,
    body: Body,
}

enum Body {
    Process(Child),
    Thread { signals: UnboundedSender<Signal>, gone: oneshot::Receiver<()> },
}

/// Call this first in `main`. The suite starts its workers by running this program again; in such a
/// process the call serves and never returns. Without it, scenarios that kill a process are not run.
pub fn serve_worker() {
    serve_worker_with(onceq::connect_backend);
}

/// As [`serve_worker`], for a suite with a [connector](crate::Suite::connector) of its own.
pub fn serve_worker_with(connector: impl Connector) {
    if std::env::var_os(WORKER_VARIABLE).is_none() {
        return SERVES_WORKERS.store(true, Relaxed);
    }
    // A frozen worker cannot notice that its pipe has closed.
    #[cfg(target_os = "linux")]
    let _ = process::set_parent_process_death_signal(Some(process::Signal::KILL));
    let _ = serve_over_pipes(Kit::new(connector));
    std::process::exit(0);
}

pub(crate) fn can_spawn() -> bool {
    SERVES_WORKERS.load(Relaxed)
}

/// Returns when the suite closes the pipe, or dies.
fn serve_over_pipes(kit: Kit) -> anyhow::Result<()> {
    let mut lines = io::stdin().lock().lines();
    let mut host = Host::thread(serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?, kit)?;
    let orders = host.orders.clone();
    std::thread::spawn(move || -> anyhow::Result<()> {
        let host = &mut host;
        while let Some(report) = host.reports.blocking_recv() {
            writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
        }
        std::process::exit(0)
    });
    lines.try_for_each(|line| Ok(orders.send(serde_json::from_str(&line?)?)?))
}

impl Host {
    pub(crate) fn thread(brief: Brief, kit: Kit) -> io::Result<Self> {
        let ((orders, their_orders), (their_reports, reports)) = (unbounded_channel(), unbounded_channel());
        let ((signals, their_signals), (going, gone)) = (unbounded_channel(), oneshot::channel());
        let runtime = Builder::new_current_thread().enable_all().build()?;
        runtime.spawn(serve(brief, kit, their_orders, their_reports));
        // Some clients' futures are very large in a debug build.
        std::thread::Builder::new().name("worker".into()).stack_size(16 << 20).spawn(move || {
            drive(runtime, their_signals);
            let _ = going.send(());
        })?;
        Ok(Self { orders, reports, body: Body::Thread { signals, gone } })
    }

    pub(crate) fn process(brief: &Brief) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // In a group of its own, it does not get the terminal's Ctrl-C before the suite has cleaned up.
        command.env(WORKER_VARIABLE, "1").process_group(0).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let ((orders, mut their_orders), (their_reports, reports)) =
            (unbounded_channel(), unbounded_channel());
        let brief = serde_json::to_string(brief)?;
        tokio::spawn(async move {
            input.write_all((brief + "\n").as_bytes()).await?;
            while let Some(order) = their_orders.recv().await {
                input.write_all((serde_json::to_string::<Order>(&order)? + "\n").as_bytes()).await?;
            }
            anyhow::Ok(())
        });
        tokio::spawn(async move {
            let mut lines = BufReader::new(output).lines();
            while let Some(line) = lines.next_line().await? {
                // Any other line is something that the backend printed.
                serde_json::from_str(&line).into_iter().try_for_each(|report| their_reports.send(report))?;
            }
            anyhow::Ok(())
        });
        Ok(Self { orders, reports, body: Body::Process(child) })
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        if let Body::Process(child) = &self.body { child.id() } else { None }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Body::Thread { signals, .. } = &self.body {
            let _ = signals.send(signal);
        } else if let Some(pid) = self.pid().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            let real = if signal == Signal::Freeze { process::Signal::STOP } else { process::Signal::CONT };
            let _ = process::kill_process(pid, real);
        }
    }

    /// Returns once nothing is left of the worker.
    pub(crate) async fn kill(self) {
        match self.body {
            Body::Process(mut child) => drop(child.kill().await),
            Body::Thread { signals, gone } => {
                drop(signals);
                let _ = gone.await;
            }
        }
    }
}

fn drive(runtime: Runtime, mut signals: UnboundedReceiver<Signal>) {
    let mut signal = Some(Signal::Thaw);
    while let Some(last) = signal {
        signal =
            if last == Signal::Freeze { signals.blocking_recv() } else { runtime.block_on(signals.recv()) };
    }
    runtime.shutdown_timeout(THREAD_END);
}
