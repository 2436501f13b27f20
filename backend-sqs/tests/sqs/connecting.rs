//! URLs, credentials, and endpoints that do not answer.

use aws_sdk_sqs::config::timeout::TimeoutConfig;
use aws_sdk_sqs::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_sqs::{Client, Config};
use onceq_core::ErrorKind;
use onceq_core::backend::{Backend, Part};
use onceq_sqs::Sqs;
use serde_json::json;
use tokio::net::TcpSocket;

use crate::relay::Fault;
use crate::rig::*;

#[tokio::test]
async fn a_wrong_url_is_refused_with_its_cause_and_without_its_secret() {
    let endpoint = emulator();
    for (url, cause) in [
        (format!("sqs://dummy:dummy-secret@us-east-1?endpoint={endpoint}&regoin=x"), "`regoin`"),
        (format!("sqs://dummy:dummy-secret@127.0.0.1:1?endpoint={endpoint}"), "sqs://REGION"),
        (format!("sqs://dummy:dummy-secret@us-east-1/queue?endpoint={endpoint}"), "sqs://REGION"),
        (format!("sqs://dummy@us-east-1?endpoint={endpoint}"), "its secret"),
        (url("ftp://127.0.0.1:1"), "http://"),
        (url("127.0.0.1:1"), "`endpoint`"),
    ] {
        let error = connect(&url).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(
            error.to_string().contains(cause) && !format!("{error:?}").contains("dummy-secret"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn credentials_come_from_the_environment_and_an_emulator_is_named_as_such() {
    let sqs = connect(&format!("sqs://us-east-1?endpoint={}", emulator())).await.unwrap();
    assert!(sqs.capabilities().server.ends_with("not AWS"), "{sqs:?}");
    assert_eq!(sqs.capabilities().retention, Some(SECOND * 14 * 86_400));
    assert_eq!(sqs.requests(), [("GetQueueUrl".into(), 1)].into());
}

#[tokio::test]
async fn a_dead_endpoint_fails_the_connection_and_leaves_no_doubt_about_a_publish() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = format!("http://{}", socket.local_addr().unwrap());
    let error = connect(&url(&endpoint)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(
        error.to_string().contains(&endpoint) && !format!("{error:?}").contains("dummy-secret"),
        "{error}"
    );

    // The endpoint lives just long enough to name the queue.
    let listener = socket.listen(1).unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let router = axum::Router::new().fallback(async || json!({"QueueUrl": "q"}).to_string());
    let server = axum::serve(listener, router).with_graceful_shutdown(async { stopped.await.unwrap() });
    let server = tokio::spawn(server.into_future());
    let sqs = connect(&url(&endpoint)).await.unwrap();
    let queue = onceq_core::backend::Address::new("n", "q").unwrap();
    assert!(sqs.exists(&queue).await.unwrap());
    stop.send(()).unwrap();
    server.await.unwrap().unwrap();
    // This call finds the pooled connection closed.
    sqs.exists(&queue).await.unwrap_err();

    let error = sqs.publish(&queue, Part::Main, &numbered(1, 1)).await.remove(0).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && !error.may_have_arrived(), "{error}");
    assert!(sqs.requests().contains_key("SendMessageBatch"));
}

#[tokio::test]
async fn refused_credentials_fail_and_narrow_ones_connect() {
    let relay = Rig::new().await.relay;
    relay.play("GetQueueUrl", [Fault::error(403, "SignatureDoesNotMatch", "x-amz-security-token:hush")]);
    let error = connect(&url(&relay.endpoint)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied);
    assert!(error.to_string().contains("SignatureDoesNotMatch") && !format!("{error:?}").contains("hush"));

    relay.play("GetQueueUrl", [Fault::Answer(404, json!("some other web server"))]);
    assert!(connect(&url(&relay.endpoint)).await.unwrap_err().to_string().contains("HTTP 404"));

    relay.play("GetQueueUrl", [Fault::error(403, "AccessDenied", "not authorized on this resource")]);
    connect(&url(&relay.endpoint)).await.unwrap();
}

#[tokio::test]
async fn a_silent_connection_ends_in_doubt_and_the_next_call_works() {
    let (rig, queue) = Rig::with_queue(false).await;
    rig.relay.play("SendMessageBatch", [Fault::Silence]);
    let error = soon(rig.sqs.publish(&queue, Part::Main, &numbered(1, 1))).await.remove(0).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.may_have_arrived(), "{error}");
    rig.publish(&queue, Part::Main, &numbered(1, 1)).await;
    assert_eq!(rig.sqs.requests()["SendMessageBatch"], 2);
    rig.clean_up().await;
}

#[tokio::test]
async fn a_callers_short_time_outs_do_not_cut_a_long_poll() {
    let (rig, queue) = Rig::with_queue(false).await;
    let short = TimeoutConfig::builder().operation_timeout(SECOND / 2).read_timeout(SECOND / 2);
    let config = Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new("us-east-1"))
        .credentials_provider(Credentials::new("dummy", "dummy", None, None, "test"))
        .endpoint_url(emulator())
        .timeout_config(short.build());
    let sqs = Sqs::from_client(Client::from_conf(config.build()));
    let review = sqs.subscribe(&queue, &intake(Part::Review)).await.unwrap();
    assert!(review.receive(1).await.unwrap().is_empty());
    assert!(sqs.capabilities().server.ends_with("not AWS"));

    sqs.close().await;
    assert_eq!(review.receive(1).await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(sqs.exists(&queue).await.unwrap_err().kind(), ErrorKind::Closed);
    rig.clean_up().await;
}
