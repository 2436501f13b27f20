//! Cuts JSON Lines, or one array, into objects as the bytes come, and knows where each one stands. It only
//! finds their ends: parsing them is left to serde.

use std::fmt;

use anyhow::{Result, bail};

/// Above what any broker takes by default. It bounds the memory that a missing brace can cost.
const MAX_OBJECT_BYTES: usize = 128 << 20;

/// A place in the input. Columns count bytes, as serde's do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Point {
    pub(super) line: u64,
    pub(super) column: u64,
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)
    }
}

/// The text of one message. If it is broken, it runs a little past the mistake.
#[derive(Debug)]
pub(super) struct Object<'a> {
    pub(super) text: &'a [u8],
    pub(super) start: Point,
    pub(super) last_line: u64,
}

/// What may come between objects.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Expect {
    ObjectOrArray,
    Object,
    FirstElement,
    Element,
    CommaOrEnd,
    Nothing,
}

pub(super) struct Splitter {
    at: Point,
    expect: Expect,
    /// The object so far, and where it began.
    text: Vec<u8>,
    start: Point,
    scan: Scan,
}

#[derive(Default)]
struct Scan {
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The last byte outside a string that was no space.
    previous: u8,
}

impl Scan {
    /// Whether the object ends with this byte. A broken one ends once that is plain, so that a line with
    /// a missing brace or quote does not swallow the rest of a pipe.
    fn ends_with(&mut self, byte: u8) -> bool {
        if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            return byte == b'\n';
        }
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => return false,
            b'"' => self.in_string = true,
            b'{' if self.depth > 0 && !matches!(self.previous, b':' | b',' | b'[') => return true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth -= 1,
            _ => {}
        }
        self.previous = byte;
        self.depth == 0
    }
}

impl Splitter {
    pub(super) fn new() -> Self {
        let at = Point { line: 1, column: 1 };
        Self { at, expect: Expect::ObjectOrArray, text: Vec::new(), start: at, scan: Scan::default() }
    }

    /// Calls `take` with each object that ends in `chunk`.
    pub(super) fn feed(
        &mut self,
        mut chunk: &[u8],
        mut take: impl FnMut(Object) -> Result<()>,
    ) -> Result<()> {
        while let Some(&first) = chunk.first() {
            if self.text.is_empty() && !self.begins_object(first)? {
                self.advance(&[first]);
                chunk = &chunk[1..];
                continue;
            }
            let end = chunk.iter().position(|&byte| self.scan.ends_with(byte));
            let (part, rest) = chunk.split_at(end.map_or(chunk.len(), |end| end + 1));
            self.text.extend_from_slice(part);
            self.advance(part);
            chunk = rest;
            if end.is_some() {
                take(self.object())?;
                self.text.clear();
                self.scan = Scan::default();
            } else if self.text.len() > MAX_OBJECT_BYTES {
                bail!("{}: the message is longer than {} MiB", self.start, MAX_OBJECT_BYTES >> 20);
            }
        }
        Ok(())
    }

    /// Ends the input. An object that is still open goes to `take`, which can say what it lacks.
    pub(super) fn finish(&self, mut take: impl FnMut(Object) -> Result<()>) -> Result<()> {
        if !self.text.is_empty() {
            take(self.object())?;
        }
        if matches!(self.expect, Expect::FirstElement | Expect::Element | Expect::CommaOrEnd) {
            bail!("{}: the input ends inside the array", self.at);
        }
        Ok(())
    }

    fn begins_object(&mut self, byte: u8) -> Result<bool> {
        self.expect = match (self.expect, byte) {
            (same, b' ' | b'\t' | b'\r' | b'\n') => same,
            // Files that were joined bring their byte-order marks along.
            (Expect::Object | Expect::ObjectOrArray, 0xEF | 0xBB | 0xBF) => self.expect,
            (Expect::Object | Expect::ObjectOrArray, b'{') => Expect::Object,
            (Expect::ObjectOrArray, b'[') => Expect::FirstElement,
            (Expect::FirstElement | Expect::Element, b'{') => Expect::CommaOrEnd,
            (Expect::CommaOrEnd, b',') => Expect::Element,
            (Expect::FirstElement | Expect::CommaOrEnd, b']') => Expect::Nothing,
            (Expect::Element, b']') => bail!("{}: the array has a trailing comma", self.at),
            (expect, _) => {
                let wanted = match expect {
                    Expect::CommaOrEnd => "`,` or `]` after a message of the array",
                    Expect::Nothing => "nothing after the array",
                    _ => "a message, which is a JSON object",
                };
                bail!("{}: expected {wanted}, but found `{}`", self.at, byte.escape_ascii());
            }
        };
        self.start = self.at;
        Ok(byte == b'{')
    }

    fn advance(&mut self, bytes: &[u8]) {
        match bytes.iter().filter(|&&byte| byte == b'\n').count() {
            0 => self.at.column += bytes.len() as u64,
            breaks => {
                self.at.line += breaks as u64;
                self.at.column = 1 + bytes.iter().rev().take_while(|&&byte| byte != b'\n').count() as u64;
            }
        }
    }

    fn object(&self) -> Object<'_> {
        Object { text: &self.text, start: self.start, last_line: self.at.line }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn split(input: &[u8], chunk: usize) -> (Vec<(Vec<u8>, Point)>, Option<String>) {
        let (mut splitter, mut objects) = (Splitter::new(), Vec::new());
        let mut take = |object: Object| {
            objects.push((object.text.to_vec(), object.start));
            Ok(())
        };
        let fed = input.chunks(chunk).try_for_each(|chunk| splitter.feed(chunk, &mut take));
        let error = fed.and_then(|()| splitter.finish(take)).err().map(|error| error.to_string());
        (objects, error)
    }

    fn object() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"[\{\}\[\]",:\\\nä a]{0,6}"#;
        let of = |values| btree_map(TEXT, values, 0..3).prop_map(Value::from_iter);
        let leaf = prop_oneof![TEXT.prop_map(Value::from), any::<i64>().prop_map(Value::from)];
        of(leaf
            .prop_recursive(3, 12, 3, move |inner| {
                prop_oneof![of(inner.clone()), vec(inner, 0..3).prop_map(Value::from)]
            })
            .boxed())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_object_is_found_whole_at_its_place(
            objects in vec((object(), any::<bool>(), "[ \t\r\n]{0,3}"), 0..5),
            array: bool,
            chunk in 1..40usize,
        ) {
            let (mut input, mut expected) = (String::from(if array { "[" } else { "" }), Vec::new());
            for (index, (object, pretty, space)) in objects.iter().enumerate() {
                input += if array && index > 0 { "," } else { "" };
                input += space;
                let text = if *pretty { format!("{object:#}") } else { object.to_string() };
                let (line, column) = (input.split('\n').count(), input.rsplit('\n').next().unwrap().len() + 1);
                input += &text;
                expected.push((text.into_bytes(), Point { line: line as u64, column: column as u64 }));
            }
            input += if array { "]\n" } else { "" };
            prop_assert_eq!(split(input.as_bytes(), chunk), (expected, None));
        }

        #[test]
        fn broken_input_is_cut_the_same_however_it_arrives(input in r#"[\{\}\[\]",:\\\na]{0,40}"#, chunk in 1..9usize) {
            prop_assert_eq!(split(input.as_bytes(), chunk), split(input.as_bytes(), 64));
        }
    }
}
