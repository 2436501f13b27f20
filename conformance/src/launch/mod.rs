//! Gets the servers of a run: from a URL, from testcontainers, or from `scripts/brokers`.

mod broker;
mod containers;
mod images;
mod script;
mod server;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use onceq::ErrorKind;
use onceq::backend::redact;
use tokio_util::sync::CancellationToken;

pub use self::broker::Broker;
use self::containers::{Container, Engine};
use self::script::{Script, ScriptControl};
use self::server::{Server, answers};
use crate::report::Report;
use crate::{Launcher, Progress, Suite, Target};

/// What a run asks for.
#[derive(Clone, Default)]
pub struct Request {
    /// The brokers. None means all that onceq ships.
    pub brokers: Vec<Broker>,
    /// A Postgres of the user's. Without it, one is looked for as a named broker is.
    pub postgres: Option<String>,
    /// Only the scenarios whose name holds this text.
    pub only: String,
    /// Whether to add the slow faults, and to restart the servers that may be restarted.
    pub full: bool,
}

/// The servers of one run. [Close](Servers::close) it afterwards.
pub struct Servers {
    request: Request,
    /// Each column of the matrix, with its target or the reason why it has none.
    columns: Vec<(Broker, Result<Target, String>)>,
    found: BTreeMap<Server, Result<Found, String>>,
}

/// A server that answers.
struct Found {
    /// Its name is not yet a broker's: two brokers share RabbitMQ.
    target: Target,
    /// Dropping it removes the container.
    _container: Option<Container>,
    script: Option<Arc<ScriptControl>>,
}

impl Servers {
    /// Finds or starts each server, and tells `note` what takes time or deserves a word.
    ///
    /// A broker that cannot be had is no error: the report shows it as not run. A URL that can never work
    /// is one, and so is a Postgres that was given and does not answer.
    pub async fn launch(mut request: Request, note: impl Fn(&str) + Sync) -> onceq::Result<Self> {
        request.brokers = Broker::line_up(request.brokers);
        if let Some(url) = &request.postgres {
            answers(url).await?;
        }
        let given = try_join_all(request.brokers.iter().map(given)).await?;

        let mut wanted: BTreeSet<_> = request.brokers.iter().filter_map(Broker::server).collect();
        wanted.extend(request.postgres.is_none().then_some(Server::Postgres));
        let sources = Sources::new(&wanted, request.full, &note).await?;
        let found = join_all(wanted.into_iter().map(async |server| (server, sources.find(server).await)));
        let found: BTreeMap<_, _> = found.await.into_iter().collect();

        let columns = request.brokers.iter().zip(given).map(|(broker, given)| {
            let target = broker.server().map_or(given, |server| match &found[&server] {
                Ok(found) => Ok(broker.on(found.target.clone())),
                Err(why) => Err(why.clone()),
            });
            (broker.clone(), target)
        });
        Ok(Self { columns: columns.collect(), request, found })
    }

    /// Runs the suite on these servers. See [`Suite::cancel`] and [`Suite::on_progress`].
    pub async fn examine(
        &self,
        cancel: CancellationToken,
        on_progress: impl Fn(Progress<'_>) + Send + Sync + 'static,
    ) -> Report {
        let mut suite = Suite::new().only(&self.request.only).full(self.request.full).cancel(cancel);
        let postgres = self.found.get(&Server::Postgres).map(|found| found.as_ref().map(|it| &it.target));
        let found_url = postgres.and_then(Result::ok).map(|target| &target.url);
        if let Some(url) = self.request.postgres.as_ref().or(found_url) {
            suite = suite.postgres(url);
        }
        let mut targets = Vec::new();
        for (broker, target) in &self.columns {
            match target {
                Ok(target) => targets.push(target.clone()),
                Err(why) => suite = suite.absent(broker.name(), why),
            }
        }

        // The cells of absent brokers come last and take no time, so they are no part of the progress.
        let (present, columns) = (targets.len(), self.columns.len());
        let suite = suite.on_progress(move |progress| {
            let total = progress.total / columns * present;
            if progress.done <= total {
                on_progress(Progress { total, ..progress });
            }
        });

        let mut report = Report::from(suite.run(targets).await);
        let place = |name: &str| self.columns.iter().position(|(broker, _)| broker.name() == name);
        report.findings.brokers.sort_by_key(|broker| place(&broker.name));
        report.only = self.request.only.clone();
        let urls = self.columns.iter().filter_map(|(it, _)| Some((it.name().into(), redact(it.url()?))));
        report.urls = urls.collect();
        report.postgres = Some(match postgres {
            None => Launcher::Url.origin().into(),
            Some(Ok(Target { server: Some(server), launcher: Launcher::Testcontainers, .. })) => {
                format!("{} ({server})", Launcher::Testcontainers.origin())
            }
            Some(Ok(target)) => target.launcher.origin().into(),
            Some(Err(why)) => format!("not run: {why}"),
        });
        report
    }

    /// Removes the containers, and starts any server of `scripts/brokers` that a scenario left dead.
    pub async fn close(self) -> anyhow::Result<()> {
        let scripts = self.found.values().flatten().filter_map(|found| found.script.as_ref());
        join_all(scripts.map(|control| control.restore())).await.into_iter().collect()
    }
}

/// The target of a broker that needs no search.
async fn given(broker: &Broker) -> onceq::Result<Result<Target, String>> {
    let Some(url) = broker.url() else { return Ok(Ok(broker.on(Target::memory()))) };
    let target = broker::target_at(url);
    match answers(&target.url).await {
        Ok(()) => Ok(Ok(broker.on(target))),
        Err(error) if error.kind() == ErrorKind::Invalid => Err(error),
        Err(error) => Ok(Err(error.to_string())),
    }
}

/// The places where a server may be had, in the order in which they are tried.
struct Sources<'a> {
    engine: Option<Engine>,
    script: Script,
    restart: bool,
    note: &'a (dyn Fn(&str) + Sync),
}

impl<'a> Sources<'a> {
    async fn new(
        wanted: &BTreeSet<Server>,
        restart: bool,
        note: &'a (dyn Fn(&str) + Sync),
    ) -> onceq::Result<Self> {
        let script = Script::locate().await?;
        let needs_docker = wanted.iter().any(|server| server.setting("URL").is_none());
        let engine = if needs_docker { Engine::connect().await } else { None };
        Ok(Self { engine, script, restart, note })
    }

    async fn find(&self, server: Server) -> Result<Found, String> {
        let variable = server.variable("URL");
        if let Some(url) = server.setting("URL") {
            // The variable is a choice, so no other server takes its place.
            return self.running_at(server, &url).await.map_err(|why| {
                if url == self.script.url(server) { why } else { format!("{variable}: {why}") }
            });
        }
        let Some(engine) = &self.engine else {
            let running = self.running_at(server, &self.script.url(server)).await;
            return running.map_err(|why| format!("{why} or Docker, or set {variable}"));
        };
        (self.note)(&format!("starting {} in a container", server.image()));
        let error = match engine.start(server, self.restart).await {
            Ok((target, container)) => {
                return Ok(Found { target, _container: Some(container), script: None });
            }
            Err(error) => error.to_string(),
        };
        // It may hold the container's whole log, which is too much for a report.
        (self.note)(&format!("{} did not start: {error}", server.image()));
        let running = self.running_at(server, &self.script.url(server)).await;
        running.map_err(|why| {
            format!("{why}, or set {variable}. {} did not start: {error:.200}", server.image())
        })
    }

    async fn running_at(&self, server: Server, url: &str) -> Result<Found, String> {
        if Server::of(url) != Some(server) {
            return Err(format!("{} is not a URL of {}", redact(url), server.product()));
        }
        let mut target = broker::target_at(url);
        if url == self.script.url(server) {
            let hint = self.script.how_to_start(server);
            // A client would go on trying a closed port for many seconds.
            if !self.script.listens(server).await {
                return Err(format!("start it with `{hint}`"));
            }
            answers(&target.url).await.map_err(|why| format!("{why}. Start it with `{hint}`"))?;
        } else {
            answers(&target.url).await.map_err(|why| why.to_string())?;
        }

        let mut script = None;
        if let Some(version) = self.script.vouch(server, url).await {
            script = self.script.control(server).filter(|_| self.restart).map(Arc::new);
            if self.restart && script.is_none() && server != Server::Postgres {
                let product = server.product();
                (self.note)(&format!("to let {product} be restarted, run: eval \"$(scripts/brokers env)\""));
            }
            let control = script.clone().map(|control| control as _);
            target = Target { launcher: Launcher::Script, server: Some(version), control, ..target };
        }
        Ok(Found { target, _container: None, script })
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("brokers", &self.brokers).finish_non_exhaustive()
    }
}

impl fmt::Debug for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Servers").field("columns", &self.columns).finish_non_exhaustive()
    }
}
