//! One test's namespace, store and folder, and the means to run the program in them.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use onceq::Bus;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::{NamedTempFile, TempDir};
use uuid::Uuid;

/// Only a test that is about to fail waits this long.
const PATIENCE: Duration = Duration::from_secs(180);

pub(crate) const RABBIT: &str = "ONCEQ_RABBIT_URL";
pub(crate) const KAFKA: &str = "ONCEQ_KAFKA_URL";
pub(crate) const SQS: &str = "ONCEQ_SQS_URL";
pub(crate) const POSTGRES: &str = "ONCEQ_POSTGRES_URL";

/// The queue that a [`Rig`] deletes afterwards. Name others with [`Rig::using`].
const QUEUE: &str = "q";

pub(crate) fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

pub(crate) fn with_option(url: &str, option: &str) -> String {
    format!("{url}{}{option}", if url.contains('?') { '&' } else { '?' })
}

/// A line for `publish`.
pub(crate) fn line(id: &str) -> String {
    format!("{}\n", json!({"id": id, "kind": "k", "effectKey": id, "payload": id}))
}

/// One field of each element, as a JSON array.
pub(crate) fn each(elements: &[Value], field: &str) -> Value {
    elements.iter().map(|element| element[field].clone()).collect()
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(future)
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub(crate) struct Rig {
    /// `ONCEQ_BROKER`, or empty.
    pub(crate) broker: String,
    /// `ONCEQ_STORE`, or empty.
    pub(crate) store: String,
    pub(crate) namespace: String,
    queues: Vec<String>,
    folder: TempDir,
}

impl Rig {
    /// No broker and no store.
    pub(crate) fn bare() -> Self {
        let namespace = format!("cli{}", &Uuid::new_v4().simple().to_string()[..16]);
        let (broker, store) = Default::default();
        Self { broker, store, namespace, queues: vec![QUEUE.into()], folder: TempDir::new().unwrap() }
    }

    /// A fresh namespace on [`RABBIT`], [`KAFKA`] or [`SQS`].
    pub(crate) fn on(broker: &str) -> Self {
        let (mut rig, url) = (Self::bare(), setting(broker));
        assert!(broker != SQS || url.contains("endpoint="), "{SQS} must name an endpoint, not AWS");
        rig.broker = with_option(&url, &format!("namespace={}", rig.namespace));
        rig
    }

    /// A schema of its own in Postgres.
    pub(crate) fn with_postgres(mut self) -> Self {
        self.store = with_option(&setting(POSTGRES), &format!("schema={}", self.namespace));
        self
    }

    pub(crate) fn with_sqlite(mut self) -> Self {
        self.store = format!("sqlite://{}", self.path("store.db").display());
        self
    }

    /// Deletes these queues afterwards too.
    pub(crate) fn using(mut self, queues: &[&str]) -> Self {
        self.queues.extend(queues.iter().map(|&queue| queue.into()));
        self
    }

    /// A file in the folder that the program runs in.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Empty if the file is missing.
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The program, with `words` split at spaces as its arguments.
    pub(crate) fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_onceq"));
        command.args(words.split_whitespace()).current_dir(self.folder.path()).env_remove("ONCEQ_LOG");
        command.env("ONCEQ_BROKER", &self.broker).env("ONCEQ_STORE", &self.store);
        command.env("AWS_ACCESS_KEY_ID", "dummy").env("AWS_SECRET_ACCESS_KEY", "dummy");
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        command
    }

    pub(crate) fn run(&self, words: &str) -> Ran {
        self.feed(words, "")
    }

    /// Runs with `input` coming through a pipe.
    pub(crate) fn feed(&self, words: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut running = Running::start(&mut self.command(words));
        running.send(input);
        running.finish()
    }

    /// Publishes to `q` a message for each id, with the id as its effect key and its payload.
    #[track_caller]
    pub(crate) fn publish(&self, ids: &[&str]) {
        self.feed("publish q", ids.iter().map(|id| line(id)).collect::<String>()).ok();
    }

    /// A worker on `q` whose command is a shell script.
    pub(crate) fn worker(&self, options: &str, script: &str) -> Command {
        let mut command = self.command(&format!("work q {options} -- sh -c"));
        command.arg(script);
        command
    }

    /// Works until `q` is idle, and returns the final counts.
    #[track_caller]
    pub(crate) fn work(&self, options: &str, script: &str) -> Value {
        Running::start(&mut self.worker(&format!("--json --until-idle 1s {options}"), script))
            .finish()
            .ok()
            .json()
    }

    /// The records of `q`, sorted by id.
    #[track_caller]
    pub(crate) fn records(&self) -> Vec<Value> {
        let mut records = self.run("review list q --json").ok().json().as_array().unwrap().clone();
        records.sort_by_key(|record| record["id"].to_string());
        records
    }

    pub(crate) fn sorted_lines(&self, name: &str) -> Vec<String> {
        let mut lines: Vec<_> = self.read(name).lines().map(String::from).collect();
        lines.sort();
        lines
    }

    /// Does something through the library, in the same namespace.
    pub(crate) fn with_bus<T>(&self, action: impl AsyncFnOnce(&Bus) -> T) -> T {
        block_on(async {
            let bus = onceq::connect(&self.broker).await.unwrap();
            let result = action(&bus).await;
            bus.close().await;
            result
        })
    }

    async fn clean_up(&self) -> anyhow::Result<()> {
        if !self.broker.is_empty() {
            let bus = onceq::connect(&self.broker).await?;
            for name in &self.queues {
                if let Ok(queue) = bus.verify_only().queue(name).await {
                    bus.backend().delete(queue.address()).await?;
                }
            }
            bus.close().await;
        }
        if self.store.starts_with("postgres") {
            let drop = AssertSqlSafe(format!("DROP SCHEMA IF EXISTS {} CASCADE", self.namespace));
            sqlx::raw_sql(drop).execute(&mut PgConnection::connect(&setting(POSTGRES)).await?).await?;
        }
        Ok(())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let cleaned = block_on(self.clean_up());
        assert!(cleaned.is_ok() || std::thread::panicking(), "cannot clean up: {cleaned:?}");
    }
}

/// The program while it runs. Dropped, it is killed.
pub(crate) struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let append = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        let child = command.stdin(Stdio::piped()).stdout(append(&stdout)).stderr(append(&stderr));
        Self { child: child.spawn().unwrap(), stdout, stderr }
    }

    /// The program may rightly have stopped reading; its exit status tells.
    pub(crate) fn send(&mut self, input: impl AsRef<[u8]>) {
        let _ = self.child.stdin.as_mut().unwrap().write_all(input.as_ref());
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub(crate) fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    /// Closes stdin, and waits for the exit.
    pub(crate) fn finish(mut self) -> Ran {
        self.child.stdin = None;
        self.wait()
    }

    /// Waits for the exit, with stdin still open.
    pub(crate) fn wait(mut self) -> Ran {
        wait_until("the program exits", || self.child.try_wait().unwrap().is_some());
        let code = self.child.wait().unwrap().code();
        Ran { code, stdout: fs::read_to_string(&self.stdout).unwrap(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        self.exits(0, "")
    }

    /// Asserts the exit status, and that stderr holds `text`.
    #[track_caller]
    pub(crate) fn exits(self, code: i32, text: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(text),
            "wanted {code} and {text:?}: {self:#?}"
        );
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}
