//! Needs a build with no broker or store feature, so scripts/test runs it apart from the rest.

#[tokio::test]
async fn a_url_whose_feature_is_off_names_the_feature() {
    let brokers = [
        ("amqp://app:secret@127.0.0.1:1", "rabbit"),
        ("amqps://app:secret@127.0.0.1:1", "rabbit"),
        ("kafka://app:secret@127.0.0.1:1", "kafka"),
        ("kafkas://app:secret@127.0.0.1:1", "kafka"),
        ("sqs://app:secret@us-east-1?endpoint=http://127.0.0.1:1", "sqs"),
    ];
    for (url, feature) in brokers {
        assert_names(&onceq::connect(url).await.unwrap_err(), feature);
    }
    for (url, feature) in
        [("postgres://app:secret@127.0.0.1:1/app", "postgres"), ("sqlite::memory:", "sqlite")]
    {
        assert_names(&onceq::connect_store(url).await.unwrap_err(), feature);
    }
}

fn assert_names(error: &onceq::Error, feature: &str) {
    let error = error.to_string();
    assert!(
        error.contains(&format!("needs the `{feature}` feature")) && !error.contains("secret"),
        "{error}"
    );
}
