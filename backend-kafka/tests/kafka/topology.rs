//! Names, surveys and counts.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use onceq_core::backend::{Address, Backend, Counts, Existing, LADDER, Part, Survey};
use rdkafka::consumer::{BaseConsumer, Consumer};

use crate::rig::*;

#[tokio::test]
async fn the_names_of_topics_and_groups_are_pinned_and_all_get_deleted() {
    let rig = Rig::without_queue("partitions=2").await;
    try_join_all((0..4).map(|_| rig.kafka.create(&rig.queue))).await.unwrap();
    for part in [Part::Main, Part::Delay(LADDER[0]), Part::Isolation, Part::Review] {
        rig.publish(part, 0..1).await;
    }
    for (part, count) in [(Part::Main, 2), (Part::Isolation, 1), (Part::Review, 1)] {
        let sub = rig.subscribe(part).await;
        take(&sub, count).await;
        sub.close().await.unwrap();
    }
    let (stem, client): (_, BaseConsumer) = (rig.topic(), plain(&[]));
    let suffix = |name: &str| name.strip_prefix(&stem).map(str::to_owned);
    let names = || -> [BTreeSet<_>; 2] {
        let topics = client.fetch_metadata(None, PATIENCE).unwrap();
        let groups = client.fetch_group_list(None, PATIENCE).unwrap();
        let topics = topics.topics().iter().filter_map(|topic| suffix(topic.name()));
        [topics.collect(), groups.groups().iter().filter_map(|group| suffix(group.name())).collect()]
    };
    let pinned = ["--delay-1s", "--delay"]
        .map(|delay| ["", delay, "--isolation", "--review"].map(String::from).into());
    assert_eq!(names(), pinned);
    let listed = rig.kafka.list(rig.queue.namespace()).await.unwrap();
    assert_eq!(listed.iter().filter_map(|name| suffix(name)).collect::<BTreeSet<_>>(), pinned[0]);
    rig.end().await;
    assert_eq!(names(), [BTreeSet::new(), BTreeSet::new()]);
}

#[tokio::test]
async fn a_survey_of_many_queues_names_what_is_missing_or_has_drifted() {
    let rig = Rig::new("partitions=2").await;
    let address = |name: &str| Address::new(rig.queue.namespace(), name).unwrap();
    let drifted = address("drifted").with_order(true);
    let topic = drifted.name(Part::Main);
    make_topic(&topic, 3, &[("retention.ms", "60000"), ("cleanup.policy", "compact")]).await;
    rig.kafka.create(&drifted).await.unwrap();
    let mut borrowed = address("borrowed").with_order(true);
    borrowed.existing = Some(Existing { name: topic.clone(), group: None });
    let mut queues = vec![rig.queue.clone(), borrowed, drifted.clone()];
    queues.extend((0..500).map(|number| address(&format!("absent-{number}"))));

    let surveys = rig.kafka.survey(&queues).await.unwrap();
    assert_eq!(surveys[..2], [Survey::default(), Survey::default()]);
    let drift = [
        "partitions = 3; it should be 2",
        "retention.ms = 60000; it should be -1",
        "cleanup.policy = compact; it should be delete",
    ];
    assert_eq!(surveys[2].drift, drift.map(|drift| format!("the topic {topic} has {drift}")));
    for (queue, survey) in queues.iter().zip(&surveys).skip(3) {
        assert_eq!(survey.missing, [Part::Main, Part::Isolation, Part::Review].map(|part| queue.name(part)));
    }
    assert_eq!(surveys.len(), queues.len());
    rig.kafka.delete(&drifted).await.unwrap();
    rig.end().await;
}

#[tokio::test]
async fn counting_leaves_out_what_is_finished_and_disturbs_nobody() {
    let rig = Rig::without_queue("partitions=2").await;
    assert_eq!(rig.counts().await, Counts { consumers: Some(0), ..Counts::default() });
    let rig = rig.created().await;
    assert!(!rig.kafka.has_suspects(&rig.queue).await.unwrap());
    for (part, count) in
        [(Part::Main, 40), (Part::Delay(LADDER[6]), 3), (Part::Isolation, 2), (Part::Review, 1)]
    {
        rig.publish(part, 0..count).await;
    }
    let sub = rig.subscribe(Part::Main).await;
    let taken = take(&sub, 40).await;
    ack(&sub, taken.iter().filter(|delivery| !number(delivery).is_multiple_of(10))).await;
    let expected =
        Counts { ready: 4, delayed: 3, isolated: 2, review: 1, consumers: Some(1), ..Counts::default() };
    rig.until(|counts| *counts == expected).await;
    assert!(rig.kafka.has_suspects(&rig.queue).await.unwrap());
    assert!(taken.iter().all(|delivery| !delivery.lease.is_cancelled()));
    rig.end().await;
}
