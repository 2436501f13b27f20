//! Particular faults, staged in the simulation's world.

use std::time::Duration;

use onceq_core::{Failure, Health, Message, Process, Received, Retry, Tx};
use tokio::time::sleep;

use super::broker::connect;
use super::plan::{Fault, Kind, Script, Settings, Spec};
use super::store::Database;
use super::world::{World, body, id};
use super::{Run, on_every_core};

/// Plays an unordered world in which every `nth` of `count` messages kills its worker.
fn with_killers(seed: u64, kind: Kind, [nth, count]: [usize; 2], edit: impl FnOnce(&mut Settings)) {
    let run = Run::edited(seed, |plan| {
        plan.settings.ordered = false;
        edit(&mut plan.settings);
        let spec = |effect| {
            let script = if effect % nth == 0 { Script::Kills } else { Script::Works };
            Spec { kind, script, effect, key: None, number: None, delay: Duration::ZERO }
        };
        plan.messages = (1..=count).map(spec).collect();
    });
    if let Some(violation) = run.violation() {
        panic!("{}", run.report(violation));
    }
}

/// The limit is exact only while nothing else goes wrong, and few drawn worlds are like that.
#[test]
fn one_killer_among_healthy_messages_is_started_no_more_than_its_limit() {
    on_every_core(0..100, |seed| {
        with_killers(seed, Kind::Plain, [4, 6], |settings| {
            (settings.stored, settings.faults) = (seed % 4 == 0, vec![])
        });
    });
}

#[test]
fn a_start_whose_record_is_in_doubt_is_not_left_to_a_neighbours_crash() {
    on_every_core(0..40, |seed| {
        with_killers(seed, Kind::Tx, [2, 12], |settings| {
            (settings.stored, settings.delivery_limit) = (true, 3);
            settings.faults = vec![(Fault::LostCommitReply, 0.2), (Fault::Deadlock, 0.2)];
        });
    });
}

#[tokio::test(start_paused = true)]
async fn an_outage_shows_in_the_health_and_costs_no_attempt_and_few_calls() {
    const LENGTH: Duration = Duration::from_secs(600);
    for (outage, organ) in [(Fault::BrokerOutage, "the broker"), (Fault::StoreOutage, "the store")] {
        let world = World::new(0, |plan| plan.settings.faults.clear());
        let node = world.node(false);
        let queue = connect(&node).await;
        let messages = (0..200).map(|at| Message::json("any", "1", id(at), body(at)).with_id(id(at)));
        assert!(queue.publish_all(messages).await.iter().all(Result::is_ok));

        let handler = async |_: Received<onceq_core::Bytes>, _: &mut Tx<Database>| {
            sleep(Duration::from_secs(1)).await;
            Ok::<_, Failure>(())
        };
        let consumer =
            queue.consumer().process(Process::default()).max_in_flight(50).retry(Retry::delays([]));
        let consumer = consumer.store(Database(node)).on_tx(handler);
        let monitor = consumer.monitor();
        let watch = async {
            sleep(Duration::from_millis(2500)).await;
            assert_eq!(monitor.health(), Health::Healthy);
            let before = world.steps();
            world.begin(outage, LENGTH);
            sleep(LENGTH / 2).await;
            assert!(monitor.health().to_string().contains(organ), "{}", monitor.health());
            sleep(LENGTH / 2).await;
            // The server that is still up is polled as ever, at two steps a call.
            let steps = world.steps() - before;
            assert!(steps < 8 * LENGTH.as_secs() as usize, "{steps} steps in an outage of {organ}");
            sleep(Duration::from_secs(120)).await;
            assert_eq!(monitor.health(), Health::Healthy);
        };
        let stats = consumer.run_until(watch).await.unwrap();
        assert_eq!((stats.applied, stats.retries, stats.reviews), (200, 0, 0));
    }
}
