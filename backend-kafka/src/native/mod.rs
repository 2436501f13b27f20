//! The calls of librdkafka that `rdkafka` lacks, or wraps so that a stranger's bytes panic. All unsafe
//! code of the crate is here.

#![allow(unsafe_code)]

mod admin;
mod queue;

use std::ffi::{CStr, c_char};
use std::ptr::NonNull;
use std::slice;

use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::BorrowedMessage;

pub(crate) use admin::Admin;
pub(crate) use queue::{Fetched, Queue};

/// Whether the broker may have stored a record whose delivery failed.
pub(crate) fn may_be_stored(report: &BorrowedMessage<'_>) -> bool {
    // SAFETY: the report keeps its message alive.
    let status = unsafe { sys::rd_kafka_message_status(report.ptr()) };
    status != sys::rd_kafka_msg_status_t::RD_KAFKA_MSG_STATUS_NOT_PERSISTED
}

/// Whether the group's coordinator has given the consumer an id that it still holds.
pub(crate) fn is_member<C: ConsumerContext>(consumer: &BaseConsumer<C>) -> bool {
    let client = consumer.client().native_ptr();
    // SAFETY: the call gives up a C string, or returns null.
    unsafe {
        let id = sys::rd_kafka_memberid(client);
        let is_member = !text(id).is_empty();
        sys::rd_kafka_mem_free(client, id.cast());
        is_member
    }
}

/// An object of librdkafka, with the function that frees it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

// SAFETY: librdkafka's objects belong to no thread. Only queues are shared, and they lock themselves.
unsafe impl<T> Send for Owned<T> {}
unsafe impl Sync for Owned<sys::rd_kafka_queue_t> {}

impl<T> Owned<T> {
    /// # Safety
    /// The caller owns `pointer`, unless it is null, and `destroy` frees it.
    unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        NonNull::new(pointer).map(|pointer| Self(pointer, destroy))
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: see `new`.
        unsafe { (self.1)(self.get()) }
    }
}

fn check(error: sys::rd_kafka_resp_err_t) -> Result<(), Code> {
    match error.into() {
        Code::NoError => Ok(()),
        code => Err(code),
    }
}

/// # Safety
/// `start` is null, or points to `len` items that live for `'a`.
unsafe fn items<'a, T>(start: *const T, len: usize) -> &'a [T] {
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, len) } }
}

/// # Safety
/// `start` is null, or points to a C string.
unsafe fn text(start: *const c_char) -> String {
    if start.is_null() { String::new() } else { unsafe { CStr::from_ptr(start) }.to_string_lossy().into() }
}
