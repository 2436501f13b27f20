//! Makes other people's text fit for a column, a header or a log line.

/// At most `max_bytes` of `text`, with control characters replaced.
pub(crate) fn tidy(text: &str, max_bytes: usize) -> String {
    let replace = |c: char| match c {
        '\n' | '\r' | '\t' => ' ',
        c if c.is_control() => '?',
        c => c,
    };
    text[..text.floor_char_boundary(max_bytes)].chars().map(replace).collect()
}
