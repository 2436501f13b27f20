//! How the Postgres store treats connections: their settings, their number, and their loss.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use onceq_core::ErrorKind;
use onceq_core::store::*;
use onceq_sql::Postgres;
use onceq_sql::sqlx::postgres::PgPoolOptions;
use onceq_sql::sqlx::{self, Connection, Executor, PgConnection};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;
use url::Url;

use crate::lab::*;

run_on!(postgres => [
    the_users_defaults_change_nothing_that_matters,
    a_silent_holder_loses_its_locks,
    dead_idle_connections_cost_no_call,
    a_small_pool_is_shared_fairly,
    a_transaction_outwaits_the_pools_time_out,
    a_message_takes_two_round_trips,
    a_server_that_is_gone_is_unavailable,
    a_silent_connection_is_given_up,
]);

async fn on_pool(lab: &Lab, options: PgPoolOptions) -> (Lab, sqlx::PgPool) {
    let pool = options.connect(&postgres_url(&format!("application_name={}", lab.name))).await.unwrap();
    let mut lab = lab.clone();
    lab.db = Db::Postgres(Postgres::from_pool(pool.clone(), &lab.name).await.unwrap());
    (lab, pool)
}

async fn the_users_defaults_change_nothing_that_matters(lab: &Lab) {
    lab.sql(
        "CREATE TABLE @seen (settings text);
         CREATE FUNCTION @see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO @seen VALUES (concat_ws(' ', VARIADIC ARRAY(SELECT current_setting(unnest(
                 '{synchronous_commit, transaction_isolation, search_path, enable_seqscan}'::text[])))));
             RETURN NULL;
         END $$;
         CREATE CONSTRAINT TRIGGER see AFTER INSERT ON @effects INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION @see()",
    )
    .await;
    for (number, default, used) in [(1, "off", "on"), (2, "remote_apply", "remote_apply")] {
        let defaults = "options=-c%20default_transaction_isolation%3Dserializable%20-c%20search_path%3Dmine";
        let lab =
            lab.with_url(&format!("{}&{defaults}%20-c%20synchronous_commit%3D{default}", lab.url)).await;
        let (mut transaction, _) = lab.begin(&subject(number)).await;
        let handler = format!("SET LOCAL synchronous_commit = off; INSERT INTO @effects VALUES ({number})");
        lab.handle(&mut transaction, &handler).await.unwrap();
        transaction.commit(apply()).await.unwrap();
        assert_eq!(lab.count(&format!("@seen WHERE settings = '{used} read committed mine on'")).await, 1);
    }
}

async fn a_silent_holder_loses_its_locks(lab: &Lab) {
    for commit in [true, false] {
        let (silent, _) = lab.open(QUEUE, &[subject(1)], Duration::from_millis(100)).await.unwrap();
        assert_eq!(lab.facts(&subject(1)).await, Facts::default());
        let ending = if commit { silent.commit(apply()).await } else { silent.rollback().await };
        assert_eq!(failure(ending), ErrorKind::Unavailable);
    }
}

async fn dead_idle_connections_cost_no_call(lab: &Lab) {
    let (untested, _) = on_pool(lab, PgPoolOptions::new().test_before_acquire(false)).await;
    for (lab, idle) in [(lab, NOW), (&untested, NOW), (&untested, Duration::from_millis(1500))] {
        let subjects: Vec<_> = (0..4).map(subject).collect();
        for (transaction, _) in join_all(subjects.iter().map(|subject| lab.begin(subject))).await {
            transaction.rollback().await.unwrap();
        }
        sleep(idle).await;
        lab.cut_connections().await;
        let (facts, backlog) = tokio::join!(lab.facts(&subjects[0]), lab.backlog(None));
        assert_eq!((facts, backlog.unwrap()), (Facts::default(), Vec::new()));
    }
}

async fn a_small_pool_is_shared_fairly(lab: &Lab) {
    for size in 1..=4 {
        let (lab, pool) = on_pool(lab, PgPoolOptions::new().max_connections(size)).await;
        let work = async |name| {
            let (transaction, _) = lab.begin(&subject(format!("{size}-{name}"))).await;
            let turn = lab.take_outbox("test", ALL, ALL, HOUR).await.unwrap();
            lab.backlog(None).await.unwrap();
            lab.count("@effects").await;
            transaction.commit(Changes { outbox: vec![entry("next", None)], ..apply() }).await.unwrap();
            drop(turn);
        };
        join_all((0..12).map(work)).await;

        // Every connection comes back as the user left it.
        for connection in join_all((0..size).map(|_| pool.acquire())).await {
            let mut connection = connection.unwrap();
            assert!(!connection.is_in_transaction());
            let sql = "SELECT current_setting('lock_timeout') = '0' AND now() = statement_timestamp()";
            assert!(sqlx::Row::get::<bool, _>(&connection.fetch_one(sql).await.unwrap(), 0));
        }
        lab.db.close().await;
    }
}

async fn a_transaction_outwaits_the_pools_time_out(lab: &Lab) {
    let options = PgPoolOptions::new().max_connections(3).acquire_timeout(Duration::from_secs(2));
    let (lab, pool) = on_pool(lab, options).await;
    let mut taken = Vec::new();
    while taken.len() < 3 {
        taken.extend(pool.acquire().await);
    }
    let release = async {
        sleep(Duration::from_secs(3)).await;
        drop(taken);
    };
    let subject = subject(1);
    tokio::join!(lab.change(&subject, apply()), release);
    assert_eq!(lab.count("@ledger").await, 1);
}

/// Stands between a store and the test server.
struct Proxy {
    /// How many times clients have sent something.
    requests: Arc<AtomicUsize>,
    /// A change silences the connections that are open.
    freeze: watch::Sender<()>,
    task: AbortHandle,
}

impl Proxy {
    async fn start(lab: &Lab) -> (Self, Lab) {
        let mut url = Url::parse(&lab.url).unwrap();
        let server = url.socket_addrs(|| Some(5432)).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let (requests, freeze) = (Arc::new(AtomicUsize::new(0)), watch::Sender::new(()));
        let (counter, signal) = (requests.clone(), freeze.clone());
        let task = tokio::spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(&*server).await.unwrap();
                links.spawn(Self::link(client, server, counter.clone(), signal.subscribe()));
            }
        });
        let proxy = Self { requests, freeze, task: task.abort_handle() };
        (proxy, lab.with_url(&format!("{url}&sslmode=disable")).await)
    }

    async fn link(
        mut client: TcpStream,
        mut server: TcpStream,
        requests: Arc<AtomicUsize>,
        mut frozen: watch::Receiver<()>,
    ) {
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let forward = async {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
                requests.fetch_add(1, SeqCst);
                let _ = to_server.write_all(&buffer[..length]).await;
            }
        };
        tokio::select! {
            biased;
            _ = frozen.changed() => std::future::pending().await,
            () = forward => {}
            _ = copy(&mut from_server, &mut to_client) => {}
        }
    }
}

async fn a_message_takes_two_round_trips(lab: &Lab) {
    let (proxy, lab) = Proxy::start(lab).await;
    let mut fewest = usize::MAX;
    // A connection costs more when it first comes out of the pool, and when it goes back.
    for number in 0..10 {
        let before = proxy.requests.load(SeqCst);
        lab.change(&keyed(number, "key"), advance("key", number)).await;
        fewest = fewest.min(proxy.requests.load(SeqCst) - before);
    }
    assert_eq!(fewest, 2);
}

async fn a_server_that_is_gone_is_unavailable(lab: &Lab) {
    let (proxy, lab) = Proxy::start(lab).await;
    let (mut transaction, _) = lab.begin(&subject(1)).await;
    proxy.task.abort();
    let connection = transaction.connection().downcast_mut::<PgConnection>().unwrap();
    eventually(async || connection.ping().await.err()).await;
    assert_eq!(failure(transaction.commit(apply()).await), ErrorKind::Unavailable);
    assert_eq!(failure(lab.open(QUEUE, &[subject(1)], HOUR).await), ErrorKind::Unavailable);
    assert_eq!(failure(lab.backlog(None).await), ErrorKind::Unavailable);
}

async fn a_silent_connection_is_given_up(lab: &Lab) {
    let (proxy, lab) = Proxy::start(lab).await;
    lab.change(&subject(0), Changes { outbox: vec![entry("1", None)], ..apply() }).await;
    let ((committed, _), (undone, _)) = (lab.begin(&subject(1)).await, lab.begin(&subject(2)).await);
    let (turn, _) = lab.take_outbox("test", ALL, ALL, HOUR).await.unwrap().unwrap();
    lab.count("@effects").await;
    proxy.freeze.send_replace(());

    let outcomes = tokio::join!(committed.commit(apply()), undone.rollback(), turn.finish(&[Relayed::Sent]));
    assert_eq!(<[_; 3]>::from(outcomes).map(failure), [ErrorKind::Unavailable; 3]);
    lab.change(&subject(3), apply()).await;
    assert_eq!(lab.count("@ledger").await, 2);
}
