//! Reads a file or stdin on a thread of its own, and hands over whatever has come as checked messages.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use encoding_rs_io::DecodeReaderBytesBuilder;
use onceq::Message;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::entry;
use super::split::{Object, Splitter};
use super::tally::Span;
use crate::output::escape;

const CHUNK_BYTES: usize = 64 << 10;

/// The messages of one read each, or as the last item why reading stopped.
pub(super) type Chunks = mpsc::Receiver<Result<Vec<(Span, Message)>>>;

#[derive(Clone)]
pub(super) struct Input {
    name: String,
    file: Arc<File>,
    /// Finishes a message, and refuses one that the broker would not take.
    complete: Arc<dyn Fn(Message) -> onceq::Result<Message> + Send + Sync>,
}

impl Input {
    pub(super) async fn open(
        path: Option<PathBuf>,
        complete: impl Fn(Message) -> onceq::Result<Message> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (name, file) = match path.filter(|path| path != "-") {
            // Opening a named pipe waits for its writer.
            Some(path) => (escape(&path.to_string_lossy()), spawn_blocking(|| File::open(path)).await?),
            None => ("stdin".into(), std::io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        };
        let file = file.with_context(|| format!("cannot open {name}"))?;
        Ok(Self { name, file: file.into(), complete: Arc::new(complete) })
    }

    /// Reads a regular file through, counts its messages and goes back. A pipe can be read only once.
    pub(super) async fn check(&self) -> Result<Option<u64>> {
        let mut file = &*self.file;
        if !file.metadata()?.is_file() {
            return Ok(None);
        }
        let (start, mut chunks, mut count) = (file.stream_position()?, self.clone().read(), 0);
        while let Some(chunk) = chunks.recv().await {
            count += chunk?.len() as u64;
        }
        file.seek(SeekFrom::Start(start))?;
        Ok(Some(count))
    }

    pub(super) fn read(self) -> Chunks {
        let (sender, chunks) = mpsc::channel(4);
        std::thread::spawn(move || {
            if let Err(error) = self.each_chunk(|chunk| sender.blocking_send(Ok(chunk)).is_ok()) {
                let _ = sender.blocking_send(Err(error.context(self.name)));
            }
        });
        chunks
    }

    /// Goes on while `deliver` returns true. The messages before a mistake are delivered.
    fn each_chunk(&self, deliver: impl Fn(Vec<(Span, Message)>) -> bool) -> Result<()> {
        let mut text = decoded(&*self.file);
        let (mut splitter, mut buffer, mut number) = (Splitter::new(), vec![0; CHUNK_BYTES], 0);
        loop {
            let length = match text.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                length => length?,
            };
            let mut messages = Vec::new();
            let take = |object: Object| {
                number += 1;
                let message = (self.complete)(entry::parse(&object)?)
                    .map_err(|error| anyhow!("{}: {error}", object.start))?;
                messages.push((Span::one(number, object.start.line, object.last_line), message));
                Ok(())
            };
            let result =
                if length == 0 { splitter.finish(take) } else { splitter.feed(&buffer[..length], take) };
            if !(messages.is_empty() || deliver(messages)) || result.is_err() || length == 0 {
                return result;
            }
        }
    }
}

/// Drops a byte-order mark, and turns UTF-16 that has one into UTF-8.
pub(crate) fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}
