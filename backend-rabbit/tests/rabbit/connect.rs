//! URLs, credentials, TLS, and connections that break or fall silent.

use onceq_core::ErrorKind::{Closed, Denied, Invalid, Unavailable};
use onceq_core::backend::{Backend, CancellationToken, Part};
use onceq_rabbit::Management;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use url::Url;

use crate::support::*;

fn tls_url(credentials: &str, options: &str) -> String {
    let options = options.replace("DIR", &env("ONCEQ_TLS_DIR"));
    format!("amqps://{credentials}127.0.0.1:{}?{options}", env("ONCEQ_RABBIT_TLS_PORT"))
}

#[tokio::test]
async fn a_wrong_password_or_vhost_is_denied_and_no_secret_shows() {
    let mut wrong_password = server_url();
    wrong_password.set_password(Some("hunter2")).unwrap();
    let api = Management::new(wrong_password.as_str().parse().unwrap()).unwrap();
    for error in [connect(&wrong_password).await.unwrap_err(), api.queues().await.unwrap_err()] {
        assert_eq!(error.kind(), Denied, "{error}");
        assert!(!format!("{error} {error:?} {api:?}").contains("hunter2"));
    }
    let mut wrong_vhost = bare_url();
    wrong_vhost.set_path("nowhere");
    let error = connect(wrong_vhost).await.unwrap_err();
    assert_eq!(error.kind(), Denied, "{error}");
    assert!(error.to_string().contains("vhost nowhere"), "{error}");
}

#[tokio::test]
async fn certificates_are_verified_and_can_log_in() {
    let client =
        "cacertfile=DIR/ca.pem&certfile=DIR/client.pem&keyfile=DIR/client.key&auth_mechanism=external";
    on("classic", async |f| {
        let queue = f.queue(false).await;
        // The second password is wrong, so only the certificate can have logged in.
        for url in [tls_url("guest:guest@", "cacertfile=DIR/ca.pem"), tls_url("guest:hunter2@", client)] {
            let rabbit = connect(url).await.unwrap();
            rabbit.publish(&queue, Part::Main, &messages(1)).await.remove(0).unwrap();
            let subscription = rabbit.subscribe(&queue, &intake(Part::Main)).await.unwrap();
            assert_eq!(numbers(&take(&subscription, 1).await), [0]);
            let shown = format!("{rabbit:?} {subscription:?}");
            assert!(!shown.contains("hunter2") && !shown.contains("PRIVATE"), "{shown}");
            rabbit.close().await;
        }
    })
    .await;
    // The server's own certificate is not valid for a client.
    let unfit = client.replace("client.", "server.");
    for options in ["", "cacertfile=DIR/client.pem", &unfit] {
        let error = connect(tls_url("", options)).await.unwrap_err();
        assert_eq!(error.kind(), Denied, "{options}: {error}");
    }
}

#[tokio::test]
async fn wrong_options_are_refused_by_name() {
    let plain = |options: &str| format!("{}?{options}", bare_url());
    for (url, hint) in [
        (plain("hartbeat=5"), "unknown option `hartbeat`"),
        (plain("heartbeat=0"), "`heartbeat` has a wrong value"),
        (plain("profile=stream"), "`quorum` or `classic`"),
        (plain("management=ftp://127.0.0.1"), "`management` is an http"),
        (tls_url("", "cacertfile=DIR/none.pem"), "cannot read `cacertfile`"),
        (tls_url("", "cacertfile=DIR/client.key"), "holds no CERTIFICATE"),
        (tls_url("", "certfile=DIR/client.pem"), "go together"),
        (tls_url("", "auth_mechanism=external"), "with a `certfile`"),
        (tls_url("", "cacertfile=DIR/ca.pem").replace("amqps", "amqp"), "not encrypted"),
        ("amqp://".into(), "no host"),
    ] {
        let error = connect(url).await.unwrap_err();
        assert!(error.kind() == Invalid && error.to_string().contains(hint), "{hint}: {error}");
    }
}

#[tokio::test]
async fn a_node_that_is_down_is_passed_over() {
    // Bound and not listening, so it refuses and nobody else can take the port.
    let down = TcpSocket::new_v4().unwrap();
    down.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let down_at = down.local_addr().unwrap();
    assert_eq!(connect(format!("amqp://{down_at}")).await.unwrap_err().kind(), Unavailable);
    let rabbit = connect(server_url().as_str().replacen('@', &format!("@{down_at},"), 1)).await.unwrap();
    assert!(rabbit.capabilities().server.starts_with("RabbitMQ"));
    rabbit.close().await;
}

#[tokio::test]
async fn everything_says_closed_after_close() {
    on("classic", async |f| {
        let queue = f.queue(false).await;
        let subscription = f.subscribe(&queue, Part::Main).await;
        f.rabbit.close().await;
        let errors = [
            soon(subscription.receive(1)).await.unwrap_err(),
            f.rabbit.publish(&queue, Part::Main, &messages(1)).await.remove(0).unwrap_err(),
            f.rabbit.subscribe(&queue, &intake(Part::Main)).await.unwrap_err(),
            f.rabbit.count(&queue).await.unwrap_err(),
            f.rabbit.create(&queue).await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [Closed; 5]);
    })
    .await;
}

/// A relay to the server. A signal silences the connections made so far, and leaves their sockets open.
async fn relay(stop: CancellationToken) -> (Url, watch::Sender<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut url = bare_url();
    let server = (url.host_str().unwrap().to_owned(), url.port().unwrap());
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    let silence = watch::Sender::new(());
    let signal = silence.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(server.clone()).await.unwrap();
            let (mut silenced, stop) = (signal.subscribe(), stop.clone());
            tokio::spawn(async move {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    _ = silenced.changed() => stop.cancelled().await,
                }
            });
        }
    });
    (url, silence)
}

#[tokio::test]
async fn a_silent_connection_costs_the_leases_and_is_replaced() {
    on("quorum", async |f| {
        let queue = f.queue(false).await;
        let stop = CancellationToken::new();
        let (url, silence) = relay(stop.clone()).await;
        let rabbit = connect(format!("{url}?heartbeat=3")).await.unwrap();
        let mut held = Vec::new();
        for part in [Part::Main, Part::Review] {
            rabbit.publish(&queue, part, &messages(1)).await.remove(0).unwrap();
            let subscription = rabbit.subscribe(&queue, &intake(part)).await.unwrap();
            held.push((take(&subscription, 1).await.remove(0), subscription));
        }
        silence.send(()).unwrap();
        let error = rabbit.publish(&queue, Part::Main, &messages(1)).await.remove(0).unwrap_err();
        assert!(error.kind() == Unavailable && error.may_have_arrived(), "{error}");
        for (incoming, subscription) in &held {
            soon(incoming.lease.cancelled()).await;
            assert_eq!(subscription.receive(1).await.unwrap_err().kind(), Unavailable);
            subscription.close().await.unwrap_err();
        }
        stop.cancel();
        let subscription = rabbit.subscribe(&queue, &intake(Part::Main)).await.unwrap();
        assert_eq!(take(&subscription, 1).await[0].delivery_count, 2);
        rabbit.publish(&queue, Part::Main, &messages(1)).await.remove(0).unwrap();
        silence.send(()).unwrap();
        subscription.close().await.unwrap_err();
        soon(rabbit.close()).await;
    })
    .await;
}
