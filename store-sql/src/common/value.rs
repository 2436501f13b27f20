//! Parameters and results in a form that both databases share.

use std::time::Duration;

use jiff::Timestamp;
use onceq_core::{Error, Result};
use uuid::Uuid;

/// A thousand years: as good as for ever, and still a time that both databases can hold.
const LONGEST: Duration = Duration::from_secs(1000 * 365 * 86_400);

pub(crate) fn micros(duration: Duration) -> u64 {
    duration.min(LONGEST).as_nanos().div_ceil(1000) as u64
}

/// A bound parameter. A null keeps its type, because Postgres prepares a statement once.
#[derive(Clone, Debug)]
pub(crate) enum Param {
    Int(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
    Uuid(Option<Uuid>),
    /// One or more of one type.
    List(Vec<Param>),
}

macro_rules! params {
    ($($value:expr),* $(,)?) => { vec![$($crate::common::Param::from($value)),*] };
}
pub(crate) use params;

macro_rules! into_param {
    ($($type:ty => $variant:ident, $convert:expr;)*) => {$(
        impl From<Option<$type>> for Param {
            fn from(value: Option<$type>) -> Self {
                Self::$variant(value.map($convert))
            }
        }

        impl From<$type> for Param {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }
    )*};
}

into_param! {
    u64 => Int, |number| number.try_into().unwrap_or(i64::MAX);
    usize => Int, |number| number.try_into().unwrap_or(i64::MAX);
    u32 => Int, i64::from;
    bool => Int, i64::from;
    Duration => Int, |duration| micros(duration) as i64;
    &str => Text, str::to_owned;
    String => Text, |text| text;
    Vec<u8> => Bytes, |bytes| bytes;
    Uuid => Uuid, |uuid| uuid;
}

impl Param {
    pub(crate) fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    /// Text that indexes nothing and may come from a stranger. Postgres would refuse a NUL in it.
    pub(crate) fn prose<'a>(text: impl Into<Option<&'a str>>) -> Self {
        text.into().map(|text| text.replace('\0', "\u{fffd}")).into()
    }
}

/// A column of a result. Times and durations are microseconds, and a UUID is text.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Null,
    Int(i64),
    Text(String),
    Bytes(Vec<u8>),
}

/// A row of a result, read from left to right.
#[derive(Clone, Debug)]
pub(crate) struct Record(std::vec::IntoIter<Value>);

impl Record {
    pub(crate) fn take<T: FromValue>(&mut self) -> Result<T> {
        let value = self.0.next().and_then(T::from_value);
        value.ok_or_else(|| Error::invalid("a table of the store holds a value that onceq did not write"))
    }
}

impl FromIterator<Value> for Record {
    fn from_iter<I: IntoIterator<Item = Value>>(values: I) -> Self {
        Self(Vec::from_iter(values).into_iter())
    }
}

pub(crate) trait FromValue: Sized {
    fn from_value(value: Value) -> Option<Self>;
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value) -> Option<Self> {
        if matches!(value, Value::Null) { Some(None) } else { T::from_value(value).map(Some) }
    }
}

macro_rules! from_value {
    ($($variant:ident => $type:ty, $convert:expr;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: Value) -> Option<Self> {
                if let Value::$variant(inner) = value { Some(inner).and_then($convert) } else { None }
            }
        }
    )*};
}

from_value! {
    Int => u64, |number| number.try_into().ok();
    Int => u32, |number| number.try_into().ok();
    Int => bool, |number| Some(number != 0);
    Int => Duration, |micros| Some(Duration::from_micros(micros.try_into().unwrap_or(0)));
    Int => Timestamp, |micros| Timestamp::from_microsecond(micros).ok();
    Text => String, Some;
    Text => Uuid, |text| text.parse().ok();
    Bytes => Vec<u8>, Some;
}
