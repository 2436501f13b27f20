//! Runs the command for one message, and turns the way it ends into an outcome.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use onceq::backend::CancellationToken;
use onceq::{Bytes, Failure, Received};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::watch;
use tokio::time::timeout;

/// `EX_TEMPFAIL` of sysexits.h.
const TEMPORARY: i32 = 75;
/// With the exit status in front, this fits the error of a terminal record.
const TAIL_BYTES: usize = 900;
/// How long stderr may stay open after the exit. Something left in the background may hold it for ever.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub(super) struct Handler {
    command: Vec<OsString>,
    /// Whether a store can record that nobody knows the outcome.
    is_external: bool,
    /// Whether stdout is kept for the program's own JSON.
    stdout_is_taken: bool,
    /// Cancelled once the command could not be started, which stops the worker.
    pub(super) broken: CancellationToken,
    breakage: OnceLock<String>,
}

impl Handler {
    pub(super) fn new(command: Vec<OsString>, is_external: bool, stdout_is_taken: bool) -> Self {
        Self {
            command,
            is_external,
            stdout_is_taken,
            broken: CancellationToken::new(),
            breakage: OnceLock::new(),
        }
    }

    pub(super) fn breakage(&self) -> Option<&String> {
        self.breakage.get()
    }

    pub(super) async fn run(self: Arc<Self>, received: Received<Bytes>) -> Result<(), Failure> {
        let mut child = self.spawn(&received).map_err(|error| self.not_started(&error))?;
        // Dropped after the group, so that a cancelled command never takes half a payload for the whole.
        let (mut stdin, stderr) = (child.stdin.take(), child.stderr.take());
        let mut group = Group(child);
        let (tail_so_far, tail) = watch::channel(Vec::new());
        let relay = tokio::spawn(relay(stderr, tail_so_far));
        // A command is free not to read its payload.
        tokio::select! {
            _ = group.0.wait() => {}
            _ = async { stdin.as_mut()?.write_all(&received.task).await.ok() } => {}
        }
        drop(stdin);
        let status = group.0.wait().await.map_err(Failure::unknown)?;
        let _ = timeout(LAST_WORDS, relay).await;
        self.outcome(status, &String::from_utf8_lossy(&tail.borrow()))
    }

    fn spawn(&self, received: &Received<Bytes>) -> io::Result<Child> {
        let message = &received.message;
        Command::new(&self.command[0])
            .args(&self.command[1..])
            .env("ONCEQ_ID", &message.id)
            .env("ONCEQ_KIND", &message.kind)
            .env("ONCEQ_SCHEMA", &message.schema)
            .env("ONCEQ_EFFECT_KEY", &message.effect_key)
            .env("ONCEQ_SEQUENCE_KEY", message.sequence_key.as_deref().unwrap_or_default())
            .env("ONCEQ_SEQUENCE", message.sequence.map(|number| number.to_string()).unwrap_or_default())
            .env("ONCEQ_ATTEMPT", received.attempt.to_string())
            .stdin(Stdio::piped())
            .stdout(if self.stdout_is_taken { io::stderr().into() } else { Stdio::inherit() })
            .stderr(Stdio::piped())
            // A terminal sends Ctrl-C to a whole group, and the command is to finish.
            .process_group(0)
            .spawn()
    }

    fn not_started(&self, error: &io::Error) -> Failure {
        if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ArgumentListTooLong) {
            return Failure::permanent(format!(
                "its envelope does not fit in environment variables: {error}"
            ));
        }
        let why = self.breakage.get_or_init(|| format!("cannot start {:?}: {error}", self.command[0]));
        self.broken.cancel();
        Failure::outage(why.clone())
    }

    fn outcome(&self, status: ExitStatus, stderr: &str) -> Result<(), Failure> {
        let tail = stderr[stderr.ceil_char_boundary(stderr.len().saturating_sub(TAIL_BYTES))..].trim();
        let with_tail = |how: String| if tail.is_empty() { how } else { format!("{how}: {tail}") };
        let exited = |code| with_tail(format!("exit status {code}"));
        let killed = || with_tail(format!("ended by signal {}", status.signal().unwrap_or_default()));
        match status.code() {
            Some(0) => Ok(()),
            Some(TEMPORARY) => Err(Failure::temporary(exited(TEMPORARY))),
            Some(code) => Err(Failure::permanent(exited(code))),
            None if self.is_external => Err(Failure::unknown(killed())),
            None => Err(Failure::permanent(killed())),
        }
    }
}

/// A command that leads its own process group. Dropped before its exit is known, the group is killed.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // There is an id only until the leader is reaped, so it cannot name anyone else's group.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Passes a command's stderr through, and keeps the end of it.
async fn relay(from: Option<ChildStderr>, tail: watch::Sender<Vec<u8>>) {
    let Some(mut from) = from else { return };
    let (mut to, mut buffer) = (tokio::io::stderr(), vec![0; 64 << 10]);
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        tail.send_modify(|tail| {
            tail.extend_from_slice(&buffer[..length]);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        });
        let _ = to.write_all(&buffer[..length]).await;
        let _ = to.flush().await;
    }
}
