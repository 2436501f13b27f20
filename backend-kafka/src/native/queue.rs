//! librdkafka's queues, read without blocking, and the records on them.

use std::ffi::{CStr, CString, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

use super::{Code, Owned, check, items, sys};

type Wake = Box<dyn Fn() + Send + Sync>;

/// A queue that calls a function whenever it stops being empty. That function runs on librdkafka's
/// threads, under the queue's lock, so it must only wake someone.
pub(crate) struct Queue {
    raw: Owned<sys::rd_kafka_queue_t>,
    _wake: Box<Wake>,
    /// The client must outlive `raw`.
    _client: Arc<dyn Send + Sync>,
}

impl Queue {
    /// # Safety
    /// The caller owns `raw`, which is null or a queue of `client`.
    pub(super) unsafe fn new(
        raw: *mut sys::rd_kafka_queue_t,
        client: Arc<dyn Send + Sync>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, Code> {
        unsafe extern "C" fn call(_: *mut sys::rd_kafka_t, wake: *mut c_void) {
            unsafe { (*wake.cast::<Wake>())() }
        }
        let raw = unsafe { Owned::new(raw, sys::rd_kafka_queue_destroy) }.ok_or(Code::Fail)?;
        let wake: Box<Wake> = Box::new(Box::new(wake));
        let opaque = ptr::from_ref::<Wake>(&wake).cast_mut().cast();
        unsafe { sys::rd_kafka_queue_cb_event_enable(raw.get(), Some(call), opaque) };
        Ok(Self { raw, _wake: wake, _client: client })
    }

    /// The queue that the consumer's `poll` serves.
    pub(crate) fn of_group<C: ConsumerContext + 'static>(
        consumer: &Arc<BaseConsumer<C>>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, Code> {
        // SAFETY: the call returns a new reference.
        unsafe {
            let raw = sys::rd_kafka_queue_get_consumer(consumer.client().native_ptr());
            Self::new(raw, consumer.clone(), wake)
        }
    }

    /// Splits one partition's records off the consumer's queue. Call it before assigning the partition.
    pub(crate) fn of_partition<C: ConsumerContext + 'static>(
        consumer: &Arc<BaseConsumer<C>>,
        topic: &str,
        partition: i32,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, Code> {
        let topic = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
        // SAFETY: the first call returns a new reference, which is not null if `new` accepts it.
        unsafe {
            let raw =
                sys::rd_kafka_queue_get_partition(consumer.client().native_ptr(), topic.as_ptr(), partition);
            let queue = Self::new(raw, consumer.clone(), wake)?;
            sys::rd_kafka_queue_forward(raw, ptr::null_mut());
            Ok(queue)
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        // SAFETY: the queue is alive.
        unsafe { sys::rd_kafka_queue_length(self.raw()) == 0 }
    }

    /// Starts a commit whose result, with an error for each partition, comes to this queue. The
    /// wrapper's own commit either blocks or reports nothing.
    pub(crate) fn commit<C: ConsumerContext>(
        &self,
        consumer: &BaseConsumer<C>,
        offsets: &TopicPartitionList,
    ) -> Result<(), Code> {
        let client = consumer.client().native_ptr();
        // SAFETY: all three are alive, and the list is copied.
        check(unsafe { sys::rd_kafka_commit_queue(client, offsets.ptr(), self.raw(), None, ptr::null_mut()) })
    }

    /// The next item of a partition's queue.
    pub(crate) fn fetch(&self) -> Option<Fetched<'_>> {
        // SAFETY: the call gives up the message, which cannot outlive the queue.
        let raw =
            unsafe { Owned::new(sys::rd_kafka_consume_queue(self.raw(), 0), sys::rd_kafka_message_destroy) };
        raw.map(|raw| Fetched(raw, PhantomData))
    }

    /// The next event. Drop it before the queue.
    pub(super) fn event(&self) -> Option<Owned<sys::rd_kafka_event_t>> {
        // SAFETY: the call gives up the event.
        unsafe { Owned::new(sys::rd_kafka_queue_poll(self.raw(), 0), sys::rd_kafka_event_destroy) }
    }

    pub(super) fn raw(&self) -> *mut sys::rd_kafka_queue_t {
        self.raw.get()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this takes the queue's lock, so the function is not running once it returns.
        unsafe { sys::rd_kafka_queue_cb_event_enable(self.raw(), None, ptr::null_mut()) }
    }
}

/// A record, the end of the log, or an error.
pub(crate) struct Fetched<'a>(Owned<sys::rd_kafka_message_t>, PhantomData<&'a Queue>);

// SAFETY, throughout: the message owns everything that it points to.
impl Fetched<'_> {
    fn fields(&self) -> &sys::rd_kafka_message_t {
        unsafe { self.0.0.as_ref() }
    }

    pub(crate) fn status(&self) -> Result<(), Code> {
        check(self.fields().err)
    }

    pub(crate) fn offset(&self) -> i64 {
        self.fields().offset
    }

    /// Milliseconds since 1970, or -1.
    pub(crate) fn timestamp(&self) -> i64 {
        unsafe { sys::rd_kafka_message_timestamp(self.0.get(), ptr::null_mut()) }
    }

    pub(crate) fn key(&self) -> &[u8] {
        unsafe { items(self.fields().key.cast(), self.fields().key_len) }
    }

    pub(crate) fn payload(&self) -> &[u8] {
        unsafe { items(self.fields().payload.cast(), self.fields().len) }
    }

    /// Each header's name and value. A null value is empty.
    pub(crate) fn headers(&self) -> impl Iterator<Item = [&[u8]; 2]> + Clone {
        let mut list = ptr::null_mut();
        let found = check(unsafe { sys::rd_kafka_message_headers(self.0.get(), &mut list) });
        let count = found.map_or(0, |()| unsafe { sys::rd_kafka_header_cnt(list) });
        (0..count).map_while(move |index| unsafe {
            let (mut name, mut value, mut len) = (ptr::null(), ptr::null(), 0);
            check(sys::rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut len)).ok()?;
            Some([CStr::from_ptr(name).to_bytes(), items(value.cast(), len)])
        })
    }
}
