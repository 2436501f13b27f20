//! Starts, stops, freezes and kills a scenario's workers, and answers their reports.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, TryFutureExt};
use onceq::backend::ServerUrl;
use onceq::store::{Subject, Uuid};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Props, Script, Stage};
use crate::history::{Event, Step};
use crate::scenario::{Scenario, not_run};
use crate::worker::{self, Brief, Cue, Handler, Host, Kit, Order, Report, Role, Signal};

/// Where a scenario waits for a lease to end.
const SHORT_LEASE: Duration = Duration::from_secs(3);
/// Elsewhere, a busy machine must not cost a worker its lease.
const LONG_LEASE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct Worker {
    pub number: usize,
    /// `None` for a thread.
    pid: Option<u32>,
    commands: UnboundedSender<Command>,
    /// Set by a worker that ended of its own accord.
    result: Arc<OnceLock<Result<u64, String>>>,
    gone: CancellationToken,
}

/// Cues and signals share one channel, so a worker is frozen before the gate that held it lets it on.
enum Command {
    Order(Order),
    Signal(Signal),
    Kill,
}

pub(super) async fn broker_url(props: &Props, scenario: &Scenario) -> Result<String> {
    let (site, mut url) = (&props.site, props.site.target.url.clone());
    if site.is_in_process() {
        return Ok(url);
    } else if scenario.kills && !worker::can_spawn() {
        return not_run("it needs worker processes: call `serve_worker` first in `main`");
    } else if scenario.kills {
        url = site.dialect.watchful(&url);
    }
    if scenario.cuts {
        let (proxy, rerouted) = site.dialect.reroute(&url, &props.cable).await?;
        props.proxies.lock().push(proxy);
        url = rerouted;
    }
    Ok(url)
}

impl Stage {
    /// The usual worker for this stage's queue.
    pub(crate) fn role(&self) -> Role {
        let long = Duration::from_secs(600);
        Role {
            queue: self.queue.name().into(),
            handler: Handler::Single,
            concurrency: 3,
            max_in_flight: 64,
            max_bytes: 32 << 20,
            retry: Vec::new(),
            delivery_limit: 5,
            lease: if self.kills { SHORT_LEASE } else { LONG_LEASE },
            deadline: long,
            grace: Duration::from_secs(20),
            gap_wait: long,
            first_sequence: 1,
        }
    }

    pub(crate) async fn worker(&self) -> Result<Worker> {
        self.start(self.role()).await
    }

    /// A worker that makes one more attempt after each of these waits, in milliseconds.
    pub(crate) async fn retrying(&self, waits: &[u64]) -> Result<Worker> {
        self.start(Role { retry: waits.iter().copied().map(Duration::from_millis).collect(), ..self.role() })
            .await
    }

    pub(crate) async fn handling(&self, handler: Handler) -> Result<Worker> {
        self.start(Role { handler, ..self.role() }).await
    }

    /// Returns once the worker is subscribed, or a message has killed it.
    pub(crate) async fn start(&self, role: Role) -> Result<Worker> {
        let store = self.database.as_ref().map(|database| database.url.clone());
        let brief =
            Brief { broker: self.broker_url.clone(), store, namespace: self.bus.namespace().into(), role };
        let host = match (self.site.is_in_process(), self.kills) {
            (true, _) => Host::thread(brief, self.cabled_kit())?,
            (false, false) => Host::thread(brief, self.site.kit.clone())?,
            (false, true) => Host::process(&brief)?,
        };
        let worker = {
            let (mut workers, (commands, received)) = (self.props.workers.lock(), unbounded_channel());
            let (number, pid, (result, gone)) = (workers.len() + 1, host.pid(), Default::default());
            let worker = Worker { number, pid, commands, result, gone };
            tokio::spawn(worker.clone().tend(host, received, self.script.clone()));
            workers.push(worker.clone());
            worker
        };
        let is_up = |event: &Event| event.worker == worker.number;
        let up = self.until(|history| match history.of("", Step::Healthy).any(is_up) || worker.is_gone() {
            true => Ok(()),
            false => Err(format!("worker {} to be healthy", worker.number)),
        });
        up.await?;
        if let Some(Err(error)) = worker.result.get() {
            bail!("worker {} could not start: {error}", worker.number);
        }
        Ok(worker)
    }

    /// Stops a worker cleanly. Returns how many duplicates under a new id it says that it suppressed.
    pub(crate) async fn stop(&self, worker: &Worker) -> Result<u64> {
        let _ = worker.commands.send(Command::Order(Order::Stop));
        self.soon(&format!("worker {} to stop", worker.number), worker.gone.cancelled()).await?;
        let result = worker.result.get().cloned().unwrap_or_else(|| Err("it died".into()));
        result.map_err(|error| anyhow!("worker {} did not stop cleanly: {error}", worker.number))
    }

    pub(crate) async fn stop_all(&self) -> Result<()> {
        let mut workers = self.props.workers.lock().clone();
        workers.retain(|worker| !worker.is_gone());
        try_join_all(workers.iter().map(|worker| self.stop(worker))).await.map(drop)
    }

    /// SIGKILL.
    pub(crate) async fn kill(&self, worker: &Worker) {
        self.fault(&format!("killing worker {}", worker.number));
        worker.end().await;
    }

    /// SIGSTOP, at a moment when the worker has no lock that the message `id` needs. A frozen worker keeps
    /// its locks: on Postgres until its deadline has passed, and on SQLite until it wakes.
    pub(crate) async fn freeze(&self, worker: &Worker, id: &str) -> Result<()> {
        let (store, queue) = (self.store()?.store(), self.address().qualified());
        let subject = [Subject { identity: Uuid::nil(), id: id.into(), effect_key: id.into(), key: None }];
        let is_free = || async {
            sleep(Duration::from_millis(250)).await;
            let Ok((transaction, _)) = store.open(&queue, &subject, LONG_LEASE).await else { return false };
            transaction.rollback().await.is_ok()
        };
        let frozen = self.poll(|| async {
            self.fault(&format!("freezing worker {}", worker.number));
            let _ = worker.commands.send(Command::Signal(Signal::Freeze));
            // A statement that was on its way may take its lock after the first look.
            if is_free().await && is_free().await {
                return Ok(Ok(()));
            }
            self.thaw(worker);
            Ok(Err(format!("worker {} to let go of its locks", worker.number)))
        });
        frozen.await
    }

    pub(crate) fn thaw(&self, worker: &Worker) {
        self.fault(&format!("waking worker {}", worker.number));
        let _ = worker.commands.send(Command::Signal(Signal::Thaw));
    }

    /// Waits until a worker's last word on its health is `health`.
    pub(crate) async fn reports(&self, worker: &Worker, health: Step) -> Result<()> {
        let is_word =
            |it: &&Event| it.worker == worker.number && matches!(it.step, Step::Healthy | Step::Unhealthy);
        self.until(|history| {
            let last = history.events().iter().rfind(is_word).filter(|word| word.step == health);
            last.map(drop).ok_or_else(|| format!("worker {} to be {health:?}", worker.number))
        })
        .await
    }

    /// Publishes until each of these workers has applied something, so that no rebalance is still to come.
    pub(crate) async fn warm_up(&self, workers: &[&Worker]) -> Result<()> {
        let began = self.now();
        for round in 1.. {
            let served = self.all(Step::Returned);
            let Some(idle) = workers.iter().find(|worker| served.iter().all(|it| it.worker != worker.number))
            else {
                break;
            };
            if self.now() > began + self.site.patience {
                bail!("worker {} got no share of {} rounds of messages", idle.number, round - 1);
            }
            let ids = super::ids(&format!("warm{}-", self.all(Step::Published).len()), 8);
            self.publish(&ids).await?;
            self.seen_each(&ids, Step::Acked).await?;
            sleep(Duration::from_millis(20) * round.min(10)).await;
        }
        Ok(())
    }

    /// Waits until the broker, if it tells at once, counts this many consumers, and they have settled.
    pub(crate) async fn await_quiet_group(&self, consumers: u64) -> Result<()> {
        let counted = self.poll(|| async {
            let counts = self.bus.backend().count(self.address()).await?;
            let all = !counts.staleness.is_zero() || counts.consumers.is_none_or(|found| found >= consumers);
            Ok(all.then_some(()).ok_or_else(|| format!("the broker to count {consumers} consumers")))
        });
        counted.await?;
        sleep(Duration::from_secs(2)).await;
        Ok(())
    }

    /// A broker in this process has no network, so its workers' backend obeys the cable itself.
    fn cabled_kit(&self) -> Kit {
        let (Kit { connector, wrap_store }, cable) = (self.site.kit.clone(), self.props.cable.clone());
        let connect = move |url: ServerUrl| {
            let cable = cable.clone();
            connector.connect(url).map_ok(move |backend| cable.lead_to(backend))
        };
        Kit { connector: Arc::new(connect), wrap_store }
    }
}

impl Worker {
    pub(crate) fn is_gone(&self) -> bool {
        self.gone.is_cancelled()
    }

    /// Where the worker is a process, and the system tells.
    pub(crate) fn resident_kib(&self) -> Option<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid?)).ok()?;
        status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()
    }

    pub(super) async fn end(&self) {
        let _ = self.commands.send(Command::Kill);
        self.gone.cancelled().await;
    }

    async fn tend(self, mut host: Host, mut commands: UnboundedReceiver<Command>, script: Arc<Script>) {
        loop {
            let report = tokio::select! {
                biased;
                Some(command) = commands.recv() => {
                    match command {
                        Command::Order(order) => drop(host.orders.send(order)),
                        Command::Signal(signal) => host.signal(signal),
                        Command::Kill => break,
                    }
                    continue;
                }
                report = host.reports.recv() => report,
            };
            let Some(Report::Steps(number, steps)) = report else {
                if let Some(Report::Ended(result)) = report {
                    self.result.get_or_init(|| result);
                }
                break;
            };
            let heard = steps.into_iter().map(|step| script.hear(Event { worker: self.number, ..step }));
            let (cues, gates): (Vec<_>, Vec<_>) = heard.unzip();
            if cues.contains(&Cue::Die) {
                break;
            }
            let (commands, gates) = (self.commands.clone(), gates.into_iter().flatten());
            let opened = join_all(gates.map(CancellationToken::cancelled_owned));
            tokio::spawn(opened.map(move |_| commands.send(Command::Order(Order::Cues(number, cues)))));
        }
        host.kill().await;
        let step = if self.result.get().is_some() { Step::Stopped } else { Step::Died };
        self.gone.cancel();
        script.record(Event { worker: self.number, ..Event::new("", "", step, "") });
    }
}
