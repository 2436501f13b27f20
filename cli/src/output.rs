//! What the program prints: data on stdout, everything else on stderr, and none of it able to steer a
//! terminal or show a password.

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use comfy_table::Table;
use onceq::Timestamp;
use onceq::backend::redact;
use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::options::wrong_use;

static READER_LEFT: AtomicBool = AtomicBool::new(false);

/// Prints a line of data as it is: [`escape`] other people's text first. A closed pipe is no error, so
/// that the exit status still tells how the command went.
pub(crate) fn print(line: impl fmt::Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(format!("{line}\n").as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => READER_LEFT.store(true, Relaxed),
        result => result.context("cannot write to stdout")?,
    }
    Ok(())
}

/// Whether stdout was closed, as by `head`.
pub(crate) fn reader_left() -> bool {
    READER_LEFT.load(Relaxed)
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    print(json(value)?)
}

/// JSON with the same meaning in which no character can steer a terminal.
pub(crate) fn json(value: &impl Serialize) -> Result<String> {
    let text = serde_json::to_string(value)?;
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            // Unescaped, these can only be the spacing of a payload that is passed through.
            '\r' | '\n' | '\t' => safe.push(' '),
            c if steers(c) => write!(safe, "\\u{:04x}", u32::from(c))?,
            c => safe.push(c),
        }
    }
    Ok(safe)
}

/// Prints aligned columns, and escapes every cell.
pub(crate) fn print_table<R>(rows: impl IntoIterator<Item = R>) -> Result<()>
where
    R: IntoIterator<Item: AsRef<str>>,
{
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| escape(cell.as_ref()))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print(table.trim_fmt())
}

/// Tells the person something, on stderr. It keeps line breaks, so quote other people's text with `{:?}`.
pub(crate) fn note(text: impl fmt::Display) {
    let mut text = text.to_string();
    for argument in std::env::args_os().filter_map(|argument| argument.into_string().ok()) {
        // A URL in the wrong place is quoted as a wrong value, or as the name of a missing file.
        if let Some(start) = argument.find("://") {
            text = text.replace(&argument[start..], &redact(&argument[start..]));
        }
    }
    let _ = io::stderr().write_all(format!("{}\n", escape_lines(&text)).as_bytes());
}

/// Other people's text on one line, with whatever could steer a terminal spelt out.
pub(crate) fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// As [`escape`], but it keeps line breaks.
pub(crate) fn escape_lines(text: &str) -> String {
    text.lines().map(escape).collect::<Vec<_>>().join("\n")
}

/// Control characters, line separators, and the marks that reorder text.
fn steers(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `1 message`, `2 messages`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// To the second, in UTC.
pub(crate) fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// Sends the library's log to stderr. The clients' own logs stay off, since they may hold credentials.
pub(crate) fn start_log() -> Result<()> {
    let level = match std::env::var("ONCEQ_LOG").ok().filter(|level| !level.is_empty()) {
        Some(level) => level.parse().map_err(|why| wrong_use(format_args!("ONCEQ_LOG: {why}")))?,
        None => LevelFilter::WARN,
    };
    let format = tracing_subscriber::fmt::layer().with_ansi(false).with_target(false).with_writer(|| Log);
    // The topology commands print these events as their data.
    let targets = [("onceq", level), ("onceq_core::topology::event", LevelFilter::OFF)];
    tracing_subscriber::registry().with(format).with(Targets::from_iter(targets)).init();
    Ok(())
}

/// Takes one whole event in each write.
struct Log;

impl Write for Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        note(escape(String::from_utf8_lossy(event).trim_end()));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
