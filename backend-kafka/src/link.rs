//! The admin connection, which is made anew whenever its picture of the cluster may be wrong.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use onceq_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::client::{closed, failed, kind_of};
use crate::native::Admin;
use crate::settings::Settings;

/// A host name may have a dead address before a live one, so one refused round proves nothing.
const CONNECT_ROUNDS: usize = 3;

struct Connection {
    admin: Admin,
    answered: AtomicBool,
    /// librdkafka's admin client never forgets a group's coordinator, even one that has moved or restarted.
    stale: AtomicBool,
}

pub(crate) struct Link {
    settings: Arc<Settings>,
    /// Counts the clients that have not ended yet.
    pub(crate) threads: TaskTracker,
    pub(crate) closing: CancellationToken,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// Why connecting has failed since the last answer.
    trouble: Mutex<Option<Error>>,
}

impl Link {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            threads: TaskTracker::new(),
            closing: CancellationToken::new(),
            connection: tokio::sync::Mutex::default(),
            trouble: Mutex::default(),
        }
    }

    /// Makes a request. `doing` completes "cannot …".
    pub(crate) async fn ask<T, F>(&self, doing: impl Display, request: impl FnOnce(Admin) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Code>>,
    {
        let connection = self.connection().await?;
        let answer =
            self.closing.run_until_cancelled(request(connection.admin.clone())).await.ok_or_else(closed)?;
        self.note_troubles(&connection);
        match answer {
            Ok(answer) => {
                connection.answered.store(true, Relaxed);
                self.trouble.lock().take();
                Ok(answer)
            }
            Err(Code::OperationTimedOut | Code::TimedOutQueue | Code::AllBrokersDown) => {
                // It goes at once, and with it any request that librdkafka still holds.
                self.connection.lock().await.take_if(|current| Arc::ptr_eq(current, &connection));
                Err(self.silence(doing))
            }
            Err(code) => {
                let moved = matches!(
                    code,
                    Code::NotCoordinator | Code::CoordinatorNotAvailable | Code::DestroyBroker
                );
                connection.stale.fetch_or(moved, Relaxed);
                Err(failed(doing, code))
            }
        }
    }

    /// The error for a cluster that does not answer.
    pub(crate) fn silence(&self, doing: impl Display) -> Error {
        let why = self.trouble.lock().clone().unwrap_or_else(|| Error::unavailable("no broker answers"));
        why.context(format_args!("cannot {doing}"))
    }

    /// Returns once connecting is hopeless. librdkafka itself would try until the request timed out.
    pub(crate) async fn refusal(&self) -> Code {
        let mut rounds = 0;
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let connection = self.connection.lock().await;
            for code in connection.iter().flat_map(|connection| self.note_troubles(connection)) {
                rounds += usize::from(code == Code::AllBrokersDown);
                if kind_of(code) == ErrorKind::Denied || rounds == CONNECT_ROUNDS {
                    return Code::AllBrokersDown;
                }
            }
        }
    }

    pub(crate) async fn close(&self) {
        self.closing.cancel();
        self.connection.lock().await.take();
        self.threads.close();
    }

    async fn connection(&self) -> Result<Arc<Connection>> {
        let mut slot = self.connection.lock().await;
        if self.closing.is_cancelled() {
            return Err(closed());
        }
        if let Some(connection) = &*slot {
            self.note_troubles(connection);
            if !connection.stale.load(Relaxed) {
                return Ok(connection.clone());
            }
        }
        let (config, threads) = (self.settings.config(&[]), self.threads.clone());
        let admin = spawn_blocking(move || Admin::new(config, &threads)).await.map_err(|_| closed())?;
        let admin = admin.map_err(|error| self.settings.refusal(&error))?;
        Ok(slot.insert(Arc::new(Connection { admin, answered: false.into(), stale: false.into() })).clone())
    }

    fn note_troubles(&self, connection: &Connection) -> Vec<Code> {
        let troubles = connection.admin.troubles();
        for (code, reason) in &troubles {
            if *code == Code::AllBrokersDown {
                connection.stale.fetch_or(connection.answered.load(Relaxed), Relaxed);
                continue;
            }
            let (reason, mut trouble) = (self.settings.secrets.hide(reason), self.trouble.lock());
            if kind_of(*code) == ErrorKind::Denied {
                *trouble = Some(Error::new(ErrorKind::Denied, reason));
            } else if trouble.as_ref().is_none_or(|old| old.kind() != ErrorKind::Denied) {
                *trouble = Some(Error::unavailable(reason));
            }
        }
        troubles.into_iter().map(|(code, _)| code).collect()
    }
}
