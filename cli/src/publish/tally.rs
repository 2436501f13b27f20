//! What became of each message of the input, as runs of neighbours with the same fate.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

/// A stretch of the input. Messages are numbered too, since a whole array may stand on one line.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Span {
    pub(super) first_line: u64,
    last_line: u64,
    first_message: u64,
    last_message: u64,
}

impl Span {
    pub(super) fn one(number: u64, first_line: u64, last_line: u64) -> Self {
        Self { first_line, last_line, first_message: number, last_message: number }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Sent,
    MayHaveArrived,
    NotSent,
}

impl Fate {
    pub(super) fn of<T>(result: &onceq::Result<T>) -> Self {
        match result {
            Ok(_) => Self::Sent,
            Err(error) if error.may_have_arrived() => Self::MayHaveArrived,
            Err(_) => Self::NotSent,
        }
    }
}

#[derive(Default)]
pub(super) struct Tally {
    runs: Vec<(Span, Fate)>,
    /// Whether the input may go on after the last run. None of that was sent.
    pub(super) has_rest: bool,
}

impl Tally {
    /// Takes the messages in the order of the input.
    pub(super) fn record(&mut self, span: Span, fate: Fate) {
        match self.runs.last_mut() {
            Some((run, same)) if *same == fate => {
                (run.last_line, run.last_message) = (span.last_line, span.last_message);
            }
            _ => self.runs.push((span, fate)),
        }
    }

    pub(super) fn published(&self) -> u64 {
        self.spans(Fate::Sent).iter().map(|span| span.last_message - span.first_message + 1).sum()
    }

    pub(super) fn report(&self, queue: &str) -> Value {
        let (line, message) = self.end();
        json!({
            "queue": queue,
            "published": self.published(),
            "sent": self.spans(Fate::Sent),
            "mayHaveArrived": self.spans(Fate::MayHaveArrived),
            "notSent": self.spans(Fate::NotSent),
            "notSentAfter": self.has_rest.then(|| json!({"line": line, "message": message})),
        })
    }

    fn spans(&self, wanted: Fate) -> Vec<Span> {
        self.runs.iter().filter(|(_, fate)| *fate == wanted).map(|(span, _)| *span).collect()
    }

    /// The line and the message that the last run ends with.
    fn end(&self) -> (u64, u64) {
        self.runs.last().map_or((0, 0), |(span, _)| (span.last_line, span.last_message))
    }

    fn describe(&self, fate: Fate) -> Option<String> {
        let spans = self.spans(fate);
        let lines = ranges("line", spans.iter().map(|span| (span.first_line, span.last_line)));
        let messages = ranges("message", spans.iter().map(|span| (span.first_message, span.last_message)));
        (!spans.is_empty()).then(|| format!("{lines} ({messages})"))
    }
}

fn ranges(noun: &str, ranges: impl Iterator<Item = (u64, u64)>) -> String {
    let range =
        |(first, last): (u64, u64)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    let list = ranges.map(range).collect::<Vec<_>>().join(", ");
    format!("{noun}{} {list}", if list.contains(['-', ',']) { "s" } else { "" })
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.runs.is_empty() {
            return f.write_str("nothing was sent");
        }
        let (line, message) = self.end();
        let rest =
            self.has_rest.then(|| format!("everything after message {message}, which ends on line {line}"));
        let unsent =
            self.describe(Fate::NotSent).into_iter().chain(rest).reduce(|a, b| format!("{a}, and {b}"));
        let show = |part: Option<String>| part.unwrap_or_else(|| "nothing".into());
        writeln!(f, "sent: {}", show(self.describe(Fate::Sent)))?;
        writeln!(f, "may have arrived: {}", show(self.describe(Fate::MayHaveArrived)))?;
        write!(f, "not sent: {}", show(unsent))
    }
}
