//! Creating, surveying, counting and deleting queues.

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use onceq_core::ErrorKind;
use onceq_core::backend::{Backend, Counts, Existing, Part, Survey};
use serde_json::json;

use crate::relay::Fault;
use crate::rig::*;

#[tokio::test]
async fn a_queue_is_made_once_counted_and_deleted() {
    let rig = Rig::new().await;
    let queue = rig.address(&"a very long name. ".repeat(10));
    assert!(!rig.sqs.exists(&queue).await.unwrap());
    assert_eq!(rig.sqs.subscribe(&queue, &intake(Part::Main)).await.unwrap_err().kind(), ErrorKind::NotFound);
    try_join_all((0..4).map(|_| rig.sqs.create(&queue))).await.unwrap();
    assert!(rig.sqs.exists(&queue).await.unwrap());

    for (part, count) in
        [(Part::Main, 1), (Part::Delay(SECOND * 900), 2), (Part::Isolation, 3), (Part::Review, 5)]
    {
        rig.publish(&queue, part, &numbered(count, 1)).await;
    }
    let review = rig.subscribe(&queue, intake(Part::Review)).await;
    take(&review, 1).await;
    let expected =
        Counts { ready: 1, in_flight: Some(1), delayed: 2, isolated: 3, review: 4, ..Counts::default() };
    assert_eq!(rig.sqs.count(&queue).await.unwrap(), expected);

    rig.behind_our_back("DeleteQueue", &queue, json!({})).await;
    let error = rig.sqs.publish(&queue, Part::Main, &numbered(1, 1)).await.remove(0).unwrap_err();
    assert!(error.kind() == ErrorKind::NotFound && !error.may_have_arrived(), "{error}");
    rig.sqs.delete(&queue).await.unwrap();
    assert_eq!(rig.sqs.count(&queue).await.unwrap(), Counts { in_flight: Some(0), ..Counts::default() });
    assert_eq!(rig.sqs.survey(&[queue]).await.unwrap()[0].missing.len(), 3);
}

#[tokio::test]
async fn an_ordered_queue_is_made_with_high_throughput_once_its_name_is_free() {
    let rig = Rig::new().await;
    let recently = Fault::error(400, "QueueDeletedRecently", "You must wait 60 seconds");
    rig.relay.play("CreateQueue", [recently]);
    let queue = rig.address("q").with_order(true);
    rig.sqs.create(&queue).await.unwrap();
    let attributes = json!({
        "MessageRetentionPeriod": "1209600", "MaximumMessageSize": "1048576", "DelaySeconds": "0",
        "FifoQueue": "true", "DeduplicationScope": "messageGroup", "FifoThroughputLimit": "perMessageGroupId",
    });
    assert_eq!(rig.relay.seen("CreateQueue")[1]["Attributes"], attributes);
    assert!(rig.sqs.exists(&queue).await.unwrap());
    rig.clean_up().await;
}

#[tokio::test]
async fn drift_is_named_and_left_alone() {
    let (rig, queue) = Rig::with_queue(false).await;
    let target = format!("arn:aws:sqs:us-east-1:000000000000:{}_q--review", rig.namespace);
    let policy = json!({"deadLetterTargetArn": target, "maxReceiveCount": 2}).to_string();
    let change = json!({"Attributes": {"DelaySeconds": "5", "RedrivePolicy": policy}});
    rig.behind_our_back("SetQueueAttributes", &queue, change).await;
    rig.sqs.create(&queue).await.unwrap();
    let survey = rig.sqs.survey(&[queue]).await.unwrap().remove(0);
    assert_eq!(survey.drift[0], format!("{}_q has DelaySeconds 5; it should be 0", rig.namespace));
    assert!(survey.drift[1].contains("RedrivePolicy") && survey.missing.is_empty());
    rig.clean_up().await;
}

#[tokio::test]
async fn an_idle_survey_of_500_queues_only_lists() {
    let rig = Rig::new().await;
    let queues: Vec<_> = (0..500).map(|n| rig.address(&format!("q{n}")).with_order(n > 50)).collect();
    stream::iter(&queues).for_each_concurrent(8, async |queue| rig.sqs.create(queue).await.unwrap()).await;
    rig.sqs.survey(&queues).await.unwrap();
    let mut expected = rig.sqs.requests();
    *expected.get_mut("ListQueues").unwrap() += 1;
    assert_eq!(rig.sqs.survey(&queues).await.unwrap(), vec![Survey::default(); 500]);
    assert_eq!(rig.sqs.requests(), expected);

    rig.behind_our_back("DeleteQueue", &queues[7], json!({})).await;
    assert_eq!(rig.sqs.survey(&queues).await.unwrap()[7].missing, [format!("{}_q7", rig.namespace)]);
    rig.clean_up().await;
}

#[tokio::test]
async fn a_survey_follows_pages_and_does_without_a_true_list() {
    let (rig, queue) = Rig::with_queue(true).await;
    let listed = rig.relay.direct("ListQueues", json!({"QueueNamePrefix": rig.namespace})).await;
    let paged = vec![Fault::Answer(200, json!({"NextToken": "more"})), Fault::Answer(200, listed)];
    let lagging = vec![Fault::Answer(200, json!({}))];
    for (replies, lookups) in [(paged, 0), (lagging, 1), (vec![Fault::error(403, "AccessDenied", "")], 1)] {
        rig.relay.play("ListQueues", replies);
        let before = rig.relay.seen("GetQueueUrl").len();
        assert_eq!(rig.sqs.survey(std::slice::from_ref(&queue)).await.unwrap(), [Survey::default()]);
        assert_eq!(rig.relay.seen("GetQueueUrl").len() - before, lookups);
    }
    let second_page = &rig.relay.seen("ListQueues")[1];
    assert_eq!((&second_page["NextToken"], &second_page["MaxResults"]), (&json!("more"), &json!(1000)));
    rig.clean_up().await;
}

#[tokio::test]
async fn an_existing_queue_is_neither_made_nor_judged_nor_deleted() {
    let rig = Rig::new().await;
    let mut queue = rig.existing("theirs", json!({"DelaySeconds": "5"})).await;
    rig.sqs.create(&queue).await.unwrap();
    assert_eq!(rig.sqs.survey(&[queue.clone()]).await.unwrap(), [Survey::default()]);
    let mut absent = queue.clone();
    absent.existing = Some(Existing { name: format!("{}-absent", rig.namespace), group: None });
    rig.sqs.create(&absent).await.unwrap();
    assert_eq!(rig.sqs.survey(&[absent]).await.unwrap()[0].missing, [format!("{}-absent", rig.namespace)]);
    rig.sqs.delete(&queue).await.unwrap();
    assert!(rig.sqs.exists(&queue).await.unwrap());

    queue.existing = Some(Existing { name: "q".repeat(81), group: None });
    assert_eq!(rig.sqs.exists(&queue).await.unwrap_err().kind(), ErrorKind::Invalid);
    rig.clean_up().await;
}
