//! Other people's text made harmless, and numbers made readable.

use std::time::Duration;

/// One line, with every character that is not visible spelt out.
pub(super) fn plain(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if matches!(c, '"' | '\'' | '\\') { safe.push(c) } else { safe.extend(c.escape_debug()) }
    }
    safe
}

/// Evidence, line by line. An entry may have several.
pub(super) fn plain_lines(entries: &[String]) -> impl Iterator<Item = String> {
    entries.iter().flat_map(|entry| entry.lines()).map(plain)
}

/// One word for a shell.
pub(super) fn quote(word: &str) -> String {
    let simple = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:".contains(c));
    if simple { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `12,345`.
pub(crate) fn grouped(number: f64) -> String {
    let digits = format!("{:.0}", number.abs());
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Milliseconds, to two or three figures.
pub(crate) fn millis(ms: f64) -> String {
    let short = |number: f64, decimals| {
        let digits = format!("{number:.decimals$}");
        digits.trim_end_matches('0').trim_end_matches('.').to_owned()
    };
    match ms.abs() {
        ..1.0 => format!("{} ms", short(ms, 2)),
        ..10.0 => format!("{} ms", short(ms, 1)),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{} s", short(ms / 1000.0, 1)),
    }
}

pub(crate) fn period(seconds: u64) -> String {
    match (seconds / 86_400, seconds % 86_400) {
        (days @ 1.., 0) => count(days as usize, "day"),
        _ => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

/// The sample that `share` of the samples do not exceed.
pub(super) fn quantile(samples: &[f64], share: f64) -> Option<f64> {
    let mut sorted: Vec<_> = samples.iter().copied().filter(|sample| sample.is_finite()).collect();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied()
}
