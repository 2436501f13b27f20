"""Speaks to onceq with pika, by docs/rabbitmq.md."""

import zlib

import pika
from cloudevents.core.formats.json import JSONFormat

import common

PLAIN = f"{common.NAMESPACE}.bank.plain"
SHARD = f"{common.NAMESPACE}.bank.sorted--ordered-{zlib.crc32(common.ACCOUNT.encode()) % 8}"
PROPERTIES = {"id": "message_id", "type": "type", "datacontenttype": "content_type", "correlationid": "correlation_id"}

connection = pika.BlockingConnection(pika.URLParameters(common.URL._replace(query="").geturl()))
channel = connection.channel()
channel.confirm_delivery()


def send(queue: str, attributes: dict[str, str], body: bytes) -> None:
    native = {PROPERTIES[name]: value for name, value in attributes.items() if name in PROPERTIES}
    headers = {f"ce_{name}": value for name, value in attributes.items() if name not in PROPERTIES}
    properties = pika.BasicProperties(delivery_mode=2, headers=headers | common.HEADERS, **native)
    channel.basic_publish(f"{common.NAMESPACE}.queues", queue, body, properties, mandatory=True)


def receive(queue: str) -> None:
    method, properties, body = next(channel.consume(queue, inactivity_timeout=common.PATIENCE))
    channel.basic_ack(method.delivery_tag)
    channel.cancel()
    attributes = {name: value for name, field in PROPERTIES.items() if (value := getattr(properties, field))}
    attributes |= {name[3:]: value for name, value in properties.headers.items() if name.startswith("ce_")}
    own = {name: value for name, value in properties.headers.items() if not name.startswith(("ce_", "x-"))}
    common.report(attributes, own, body)


if common.ACTION == "send":
    for _ in range(2):
        send(PLAIN, common.attributes("binary"), common.BODY)
    send(PLAIN, common.blob(), common.BINARY)
    send(PLAIN, {"datacontenttype": common.STRUCTURED}, JSONFormat().write(common.structured_event()))
    send(PLAIN, {"datacontenttype": common.STRUCTURED}, common.INVALID)
    send(PLAIN, {"datacontenttype": "application/json"}, common.FOREIGN)
    for change in common.out_of_order():
        send(SHARD, change, common.BODY)
else:
    receive(PLAIN)
    receive(SHARD)
connection.close()
