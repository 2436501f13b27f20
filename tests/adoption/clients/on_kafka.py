"""Speaks to onceq with confluent-kafka and the CloudEvents SDK, by docs/kafka.md."""

from cloudevents.core.bindings.kafka import KafkaMessage, from_kafka_event, to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Message, Producer, TopicPartition

import common

PLAIN = f"{common.NAMESPACE}.bank.plain"
SORTED = f"{common.NAMESPACE}.bank.sorted--ordered"
CLUSTER = {"bootstrap.servers": common.URL.netloc}

producer = Producer(CLUSTER | {"enable.idempotence": True, "partitioner": "murmur2_random"})


def send(topic: str, record: KafkaMessage) -> int:
    """Returns the partition that the record went to."""
    reports: list[tuple[KafkaError | None, Message]] = []
    headers = record.headers | common.HEADERS
    producer.produce(topic, record.value, record.key, headers=headers, on_delivery=lambda *it: reports.append(it))
    producer.flush(common.PATIENCE)
    [(error, sent)] = reports
    assert error is None, error
    return sent.partition()


def receive(topic: str, partitions: list[int]) -> None:
    consumer = Consumer(CLUSTER | {"group.id": f"{topic}.python", "enable.auto.commit": False})
    consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in partitions])
    record = consumer.poll(common.PATIENCE)
    assert record.error() is None, record.error()
    headers = dict(record.headers())
    event = from_kafka_event(KafkaMessage(headers, record.key(), record.value()))
    attributes = event.get_attributes() | {"time": event.get_time().strftime("%Y-%m-%dT%H:%M:%SZ")}
    own = {name: value.decode() for name, value in headers.items() if not name.startswith(("ce_", "content-type"))}
    common.report(attributes, own, record.value())
    consumer.close()


if common.ACTION == "send":
    for _ in range(2):
        send(PLAIN, to_binary_event(CloudEvent(common.attributes("binary"), common.PAYLOAD)))
    send(PLAIN, to_structured_event(CloudEvent(common.blob(), common.BINARY)))
    send(PLAIN, to_structured_event(common.structured_event()))
    send(PLAIN, KafkaMessage({"content-type": common.STRUCTURED.encode()}, None, common.INVALID))
    send(PLAIN, KafkaMessage({}, None, common.FOREIGN))
    for change, encode in zip(common.out_of_order(), [to_binary_event, to_structured_event, to_binary_event]):
        send(SORTED, encode(CloudEvent(change, common.PAYLOAD)))
else:
    receive(PLAIN, list(range(int(common.OPTIONS["partitions"]))))
    # onceq's record must be first in the partition that this client chooses for the same key.
    receive(SORTED, [send(SORTED, KafkaMessage({}, common.ACCOUNT, b""))])
