//! Ready-made adapters for [`Consumer::adapt`](crate::Consumer::adapt). Each leaves alone a message that
//! is not its business, so several can serve one queue.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::structured;
use crate::handler::decode;
use crate::{Failure, JSON, Message, Task};

/// Reads the body as the task `T`, unless the message names another kind or schema.
///
/// The task gives the sequence key and number if it has them, and the effect key if the message has none.
pub fn json<T: Task>(message: &mut Message) -> Result<(), Failure> {
    let fits = |given: &str, wanted| given.is_empty() || given == wanted;
    if !fits(&message.kind, T::KIND) || !fits(&message.schema, T::SCHEMA) {
        return Ok(());
    }
    let task: T = decode(&message.body).map_err(|cause| format!("the body is no {}: {cause}", T::KIND))?;
    (message.kind, message.schema) = (T::KIND.into(), T::SCHEMA.into());
    if message.effect_key.is_empty() {
        message.effect_key = task.effect_key();
    }
    if message.content_type.is_empty() {
        message.content_type = JSON.into();
    }
    message.sequence_key = task.sequence_key().or(message.sequence_key.take());
    message.sequence = task.sequence().or(message.sequence);
    Ok(())
}

/// As [`json`], for the messages whose header `__TypeId__` is `type_id`. Spring puts the class there.
pub fn spring<T: Task>(type_id: &str) -> impl Fn(&mut Message) -> Result<(), Failure> + Send + Sync + use<T> {
    let type_id = type_id.to_owned();
    move |message| {
        if message.headers.get("__TypeId__") != Some(&type_id) {
            return Ok(());
        }
        message.kind.clear();
        json::<T>(message)
    }
}

/// Gives a CloudEvent with no effect key its source and id as one, with a space between them.
///
/// That suppresses copies of one event, but not a second event for the same effect.
pub fn source_and_id(message: &mut Message) -> Result<(), Failure> {
    if message.effect_key.is_empty() && !message.source.is_empty() && !message.id.is_empty() {
        message.effect_key = format!("{} {}", message.source.replace(' ', "%20"), message.id);
    }
    Ok(())
}

/// Takes a message out of the JSON notification that SNS wraps it in. Put it before other adapters.
///
/// The notification's id, topic and time become the id, source and time, and its subject the header
/// `Subject`. Its message attributes are read as SQS's are, and a structured CloudEvent inside is read too.
pub fn sns(message: &mut Message) -> Result<(), Failure> {
    let notification = decode::<Notification>(&message.body).ok();
    let Some(notification) = notification.filter(|it| it.r#type == "Notification" && message.kind.is_empty())
    else {
        return Ok(());
    };
    message.id = notification.message_id;
    message.source = notification.topic_arn.into();
    message.body = notification.message.into();
    message.content_type = "".into();
    message.set_attribute("time", &notification.timestamp);
    message.headers.extend(notification.subject.map(|subject| ("Subject".into(), subject)));
    for (name, Attribute { value }) in notification.message_attributes {
        let lower = name.to_ascii_lowercase();
        match lower.strip_prefix("ce_").or(lower.strip_prefix("ce-")) {
            Some(attribute) => message.set_attribute(attribute, &value),
            None if lower == "content-type" => message.content_type = value.into(),
            None => drop(message.headers.insert(name, value)),
        }
    }
    structured::unwrap(message)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Notification {
    r#type: String,
    message_id: String,
    topic_arn: String,
    timestamp: String,
    subject: Option<String>,
    message: String,
    #[serde(default)]
    message_attributes: BTreeMap<String, Attribute>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Attribute {
    value: String,
}
