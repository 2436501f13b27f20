//! Large runs on each real broker with Postgres, judged from the effect table alone.

mod run;

use std::collections::{BTreeMap, BTreeSet};

use onceq::{Message, Reason, Task};
use onceq_soak::Change;
use run::Run;

/// 100,000 messages, of which 5% are duplicates, 1% fail once and 0.1% have an unknown schema.
async fn mixed_load(broker: &str) {
    let run = Run::new(broker, false).await;
    let mut random = fastrand::Rng::with_seed(2);
    let (mut messages, mut effects, mut unknown) = (Vec::<Message>::new(), Vec::new(), BTreeSet::new());
    for n in 0..100_000 {
        let change = Change { account: n, number: 1, fails_once: n % 100 == 1 };
        let mut message = change.to_message().unwrap();
        if n % 20 == 19 {
            // Near its original or far from it, under the same id or a new one.
            let reach = if random.bool() { 10 } else { messages.len() };
            let original = messages[messages.len() - 1 - random.usize(..reach)].clone();
            let same_id = random.bool() || unknown.contains(&original.id);
            message = if same_id { original } else { original.with_id(message.id) };
        } else if n % 1000 == 500 {
            message.schema = "from-the-future".into();
            unknown.insert(message.id.clone());
        } else {
            effects.push((n, change.fails_once));
        }
        messages.push(message);
    }
    run.publish(messages).await;

    let worker = run.worker(false);
    run.wait_for_effects(effects.len()).await;
    run.finish([worker]).await;

    let mut rows = run.effects().await;
    rows.sort();
    assert!(rows.iter().map(|row| row.0).eq(effects.iter().map(|effect| effect.0)), "the rows differ");
    let retried = |(row, effect): (&(i32, i32, i32), &(i32, bool))| row.2 == 1 + i32::from(effect.1);
    assert!(rows.iter().zip(&effects).all(retried), "a failed attempt left its row");
    let records = run.records().await;
    assert!(records.iter().all(|record| record.reason == Reason::UnknownSchema));
    assert_eq!(records.len(), 100);
    assert_eq!(records.iter().map(|record| record.message.id.clone()).collect::<BTreeSet<_>>(), unknown);
    run.clean_up().await;
}

/// Three workers take 50,000 messages over 500 keys, and one of them is killed after every 1,500 effects.
async fn killed_workers(broker: &str) {
    const ACCOUNTS: i32 = 500;
    const CHANGES: i32 = 100;
    let run = Run::new(broker, true).await;
    let mut random = fastrand::Rng::with_seed(3);
    let mut accounts: Vec<_> = (0..ACCOUNTS * CHANGES).map(|n| n % ACCOUNTS).collect();
    random.shuffle(&mut accounts);
    let mut counts = BTreeMap::new();
    let changes = accounts.iter().map(|&account| {
        let number = *counts.entry(account).and_modify(|count| *count += 1).or_insert(1);
        Change { account, number, fails_once: random.u32(..100) == 0 }.to_message().unwrap()
    });
    run.publish(changes.collect()).await;

    let mut workers = [0, 1, 2].map(|n| run.worker(n == 2));
    for kill in 1..=32 {
        run.wait_for_effects(kill * 1500).await;
        let victim = random.usize(..3);
        assert_eq!(workers[victim].try_wait().unwrap(), None, "a worker ended by itself");
        workers[victim].kill().await.unwrap();
        workers[victim] = run.worker(victim == 2);
    }
    run.wait_for_effects(accounts.len()).await;
    run.finish(workers).await;

    let mut applied = BTreeMap::<_, Vec<_>>::new();
    for (account, number, _) in run.effects().await {
        applied.entry(account).or_default().push(number);
    }
    assert_eq!(applied.len(), ACCOUNTS as usize);
    for (account, numbers) in applied {
        assert_eq!(numbers, (1..=CHANGES).collect::<Vec<_>>(), "account {account}");
    }
    assert_eq!(run.records().await.len(), 0);
    run.clean_up().await;
}

macro_rules! on_brokers {
    ($($broker:ident),*) => {$(
        mod $broker {
            #[tokio::test(flavor = "multi_thread")]
            async fn a_mixed_load_ends_as_exactly_the_expected_rows_and_records() {
                super::mixed_load(stringify!($broker)).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn killed_workers_lose_double_and_reorder_nothing() {
                super::killed_workers(stringify!($broker)).await;
            }
        }
    )*};
}

on_brokers!(rabbit, kafka, sqs);
