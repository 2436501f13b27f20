//! Stands between the SDK and the emulator: it records requests, and plays faults that only AWS has.

use std::collections::{HashMap, VecDeque};
use std::future;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

#[derive(Clone)]
pub(crate) enum Fault {
    /// Answers with this status and body, and passes nothing on.
    Answer(u16, Value),
    /// Passes the request on, and answers with a server error.
    LoseReply,
    /// Passes the request on, and holds the reply back.
    DelayReply(Duration),
    /// Passes on all entries of a batch but this one, which fails with this code and blame.
    FailEntry(usize, &'static str, bool),
    Silence,
}

impl Fault {
    pub(crate) fn error(status: u16, code: &str, text: &str) -> Self {
        Self::Answer(status, json!({"__type": format!("com.amazonaws.sqs#{code}"), "message": text}))
    }
}

pub(crate) struct Relay {
    pub(crate) endpoint: String,
    upstream: String,
    client: reqwest::Client,
    faults: Mutex<HashMap<String, VecDeque<Fault>>>,
    seen: Mutex<Vec<(String, Value)>>,
}

impl Relay {
    pub(crate) async fn start(upstream: String) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Arc::new(Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            upstream,
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            faults: Mutex::default(),
            seen: Mutex::default(),
        });
        let router =
            Router::new().fallback(serve).layer(DefaultBodyLimit::disable()).with_state(relay.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        relay
    }

    /// The next requests of `action` meet these faults, one each.
    pub(crate) fn play(&self, action: &str, faults: impl IntoIterator<Item = Fault>) {
        self.faults.lock().insert(action.into(), faults.into_iter().collect());
    }

    pub(crate) fn seen(&self, action: &str) -> Vec<Value> {
        self.seen.lock().iter().filter(|(seen, _)| seen == action).map(|(_, body)| body.clone()).collect()
    }

    /// The entries of each batch request of `action`.
    pub(crate) fn batches(&self, action: &str) -> Vec<Vec<Value>> {
        self.seen(action).iter().map(|request| request["Entries"].as_array().unwrap().clone()).collect()
    }

    /// Calls the emulator directly, as another program would.
    pub(crate) async fn direct(&self, action: &str, request: Value) -> Value {
        let (status, reply) = self.forward(action, &request).await;
        assert_eq!(status, 200, "{action}: {reply}");
        reply
    }

    async fn forward(&self, action: &str, request: &Value) -> (u16, Value) {
        let call = self.client.post(&self.upstream).header("x-amz-target", format!("AmazonSQS.{action}"));
        let call = call.header("content-type", "application/x-amz-json-1.0").body(request.to_string());
        let reply = call.send().await.expect("the SQS emulator is down: run scripts/test");
        (reply.status().as_u16(), reply.json().await.unwrap_or(json!({})))
    }
}

async fn serve(State(relay): State<Arc<Relay>>, headers: HeaderMap, body: Bytes) -> (StatusCode, String) {
    let action = headers["x-amz-target"].to_str().unwrap().trim_start_matches("AmazonSQS.");
    let mut request: Value = serde_json::from_slice(&body).unwrap();
    relay.seen.lock().push((action.into(), request.clone()));
    let fault = relay.faults.lock().get_mut(action).and_then(VecDeque::pop_front);
    let (status, reply) = match fault {
        None => relay.forward(action, &request).await,
        Some(Fault::Answer(status, reply)) => (status, reply),
        Some(Fault::Silence) => future::pending().await,
        Some(Fault::LoseReply) => {
            relay.forward(action, &request).await;
            (500, json!({"__type": "InternalError"}))
        }
        Some(Fault::DelayReply(time)) => {
            let reply = relay.forward(action, &request).await;
            tokio::time::sleep(time).await;
            reply
        }
        Some(Fault::FailEntry(index, code, sender_fault)) => {
            let entries = request["Entries"].as_array_mut().unwrap();
            let failed =
                json!([{"Id": entries.remove(index)["Id"], "Code": code, "SenderFault": sender_fault}]);
            let rest = if entries.is_empty() { json!({}) } else { relay.direct(action, request).await };
            (200, json!({"Successful": rest.get("Successful").unwrap_or(&json!([])), "Failed": failed}))
        }
    };
    (StatusCode::from_u16(status).unwrap(), reply.to_string())
}
