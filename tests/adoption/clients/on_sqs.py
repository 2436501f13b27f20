"""Speaks to onceq with boto3, by docs/sqs.md."""

import base64
import json
import uuid

import boto3
from cloudevents.core.formats.json import JSONFormat

import common

sqs = boto3.client(
    "sqs",
    region_name=common.URL.hostname,
    endpoint_url=common.OPTIONS["endpoint"],
    aws_access_key_id="dummy",
    aws_secret_access_key="dummy",
)
PLAIN = sqs.get_queue_url(QueueName=f"{common.NAMESPACE}_bank_plain")["QueueUrl"]
SORTED = sqs.get_queue_url(QueueName=f"{common.NAMESPACE}_bank_sorted--ordered.fifo")["QueueUrl"]
GROUP = f"onceq:{uuid.uuid5(uuid.UUID(int=0), common.ACCOUNT)}"


def send(queue: str, fields: dict[str, str], body: bytes, **fifo: str) -> None:
    strings = {name: {"DataType": "String", "StringValue": value} for name, value in fields.items()}
    sqs.send_message(QueueUrl=queue, MessageBody=body.decode(), MessageAttributes=strings, **fifo)


def packed(attributes: dict[str, str], **more: str) -> dict[str, str]:
    return {"onceq": json.dumps({"v": 1, "attributes": attributes, "headers": common.HEADERS, **more})}


def receive(queue: str, group: str | None) -> None:
    [message] = sqs.receive_message(
        QueueUrl=queue,
        WaitTimeSeconds=20,
        MessageAttributeNames=["All"],
        MessageSystemAttributeNames=["MessageGroupId"],
    )["Messages"]
    assert message.get("Attributes", {}).get("MessageGroupId") == group, message
    head = json.loads(message["MessageAttributes"]["onceq"]["StringValue"])
    body = base64.b64decode(message["Body"]) if head.get("body") == "base64" else message["Body"].encode()
    common.report(head["attributes"], head.get("headers", {}), body)


if common.ACTION == "send":
    binary = common.attributes("binary")
    send(PLAIN, packed(binary), common.BODY)
    send(PLAIN, {f"ce_{name}": value for name, value in binary.items()} | common.HEADERS, common.BODY)
    send(PLAIN, packed(common.blob(), body="base64"), base64.b64encode(common.BINARY))
    send(PLAIN, common.HEADERS, JSONFormat().write(common.structured_event()))
    send(PLAIN, {}, common.INVALID)
    notification = {
        "Type": "Notification",
        "MessageId": str(uuid.uuid4()),
        "TopicArn": "arn:aws:sns:us-east-1:000000000000:changes",
        "Timestamp": "2024-05-01T12:00:00.000Z",
        "Message": common.FOREIGN.decode(),
    }
    send(PLAIN, {}, json.dumps(notification).encode())
    for change in common.out_of_order():
        send(SORTED, packed(change), common.BODY, MessageGroupId=GROUP, MessageDeduplicationId=str(uuid.uuid4()))
else:
    receive(PLAIN, None)
    receive(SORTED, GROUP)
