//! A sink's own queue limit: the warning before it, changing it, and large events under `when_full: skip`.

use opgate_tests::{Opgate, eventually, eventually_eq, until};
use serde_json::Value;

use super::{Shop, apply, shows, status};

const SINK: &str = "/routes/0/sinks/0/publisher";

impl Shop {
    /// The sink of the route `first` has these options, and that of `second` has none.
    fn with_queue(&self, options: &str) -> String {
        self.config(&[("first", ""), ("second", "")]).replacen("rest: {", &format!("rest: {{{options}, "), 1)
    }

    async fn expect_count(&self, route: &str, count: usize) {
        eventually_eq(route, count, async || self.delivered(route).len()).await;
    }
}

#[tokio::test]
async fn status_gives_the_time_left_and_a_lower_limit_drops_nothing_that_is_queued() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.with_queue("max_queue_size: 8MiB")).await;
    opgate.cli(&["pause", "first"]).await.success();
    shows(&opgate, &format!("{SINK}/queue_limit_bytes"), 8 << 20).await;
    shop.insert_noise(0..150, 20_000).await;
    shop.expect_count("second", 150).await;
    // Each queue has a writer of its own, so this one may not have all the orders yet.
    let is_filled = |status: &Value| status["warnings"][0]["cause"].to_string().contains("sink.first.rest is 3");
    let warned = eventually("the warning", async || Some(status(&opgate).await).filter(is_filled)).await;
    let warning = warned["warnings"][0]["cause"].as_str().unwrap();
    assert!(warning.contains("is left at the current rate"), "{warning}");
    assert!(warned.pointer(&format!("{SINK}/queue_seconds_left")).unwrap().is_u64());

    apply(&opgate, &shop.with_queue("max_queue_size: 1MiB"), &[]).await.success();
    shop.insert_noise(150..160, 20_000).await;
    shows(&opgate, "/sources/0/router/state", "waiting").await;
    opgate.cli(&["resume", "first"]).await.success();
    shop.expect_count("first", 160).await;
    until("the warning to go", async || status(&opgate).await["warnings"][0].is_null()).await;
}

#[tokio::test]
async fn skip_frees_a_waiting_source_and_wait_ends_the_gap() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.with_queue("max_queue_size: 1MiB")).await;
    opgate.cli(&["pause", "first"]).await.success();
    shop.insert_noise(0..300, 20_000).await;
    shows(&opgate, "/sources/0/router/state", "waiting").await;
    apply(&opgate, &shop.with_queue("max_queue_size: 1MiB, when_full: skip"), &[]).await.success();
    shop.expect_count("second", 300).await;
    shows(&opgate, "/sources/0/router/queue_batches", 0).await;
    assert!(status(&opgate).await["warnings"].to_string().contains("are being skipped"));

    apply(&opgate, &shop.with_queue("max_queue_size: 1MiB, when_full: wait"), &[]).await.success();
    shop.insert_noise(300..400, 20_000).await;
    opgate.cli(&["resume", "first"]).await.success();
    until("the later orders", async || shop.delivered("first").range(300..).count() == 100).await;
    // An earlier order may still be on its way.
    shows(&opgate, &format!("{SINK}/queue_batches"), 0).await;
    let sink = status(&opgate).await.pointer(SINK).cloned().unwrap();
    // The router's restart may repeat an order that was queued, which then counts as skipped too.
    let (missing, skipped) = (400 - shop.delivered("first").len() as u64, sink["gap_events"].as_u64().unwrap());
    assert!(missing > 200 && (missing..=300).contains(&skipped) && sink["skipping"] == false, "{missing}: {sink}");
}

#[tokio::test]
async fn a_large_event_is_skipped_whole_and_leaves_nothing_behind() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.with_queue("max_queue_size: 2MiB, when_full: skip")).await;
    opgate.cli(&["pause", "first"]).await.success();
    // The queue takes the first two of the second order's four frames: more than half of its size.
    shop.insert_noise(0..1, 700_000).await;
    shop.insert_noise(1..2, 1_800_000).await;
    shows(&opgate, &format!("{SINK}/gap_events"), 1).await;
    opgate.cli(&["resume", "first"]).await.success();
    shows(&opgate, &format!("{SINK}/skipping"), false).await;
    shows(&opgate, &format!("{SINK}/queue_batches"), 0).await;

    shop.insert_noise(2..3, 3_000_000).await;
    shop.insert_noise(3..4, 700_000).await;
    eventually_eq("the orders that fit", [0, 3].into(), async || shop.delivered("first")).await;
    shop.expect_count("second", 4).await;
    let gaps = status(&opgate).await.pointer(&format!("{SINK}/gaps")).cloned().unwrap();
    assert!(gaps[0]["cause"].as_str().unwrap().ends_with("its queue was full"), "{gaps}");
    assert!(gaps[1]["cause"].as_str().unwrap().ends_with("too large for its queue"), "{gaps}");
}
