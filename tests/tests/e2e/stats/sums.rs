//! `sum`, `timezone` and `keep_for`.

use bson::{Bson, DateTime, Decimal128, Document, doc};
use opgate_tests::{Mongo, Opgate, eventually_eq, http};
use serde_json::json;

use super::{browser::Browser, config, post};

fn decimal(digits: &str) -> Bson {
    digits.parse::<Decimal128>().unwrap().into()
}

fn date(text: &str) -> DateTime {
    DateTime::parse_rfc3339_str(text).unwrap()
}

#[tokio::test]
async fn sums_are_exact_by_local_day_and_old_buckets_expire() {
    let mongo = Mongo::shared().await;
    let database = mongo.database();
    let (orders, visits) = (database.collection("orders"), database.collection("visits"));
    let routes = |keep_for: &str| {
        let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    sinks:
      - stats: {name: now, count: documents, time: at, sum: {revenue: total}, sizes: 1d, timezone: Europe/Berlin}
      - stats: {name: changes, time: at, sum: {revenue: total}, sizes: 1d, timezone: Europe/Berlin}
  - {name: visits, match: {namespace: $DB.visits}, sinks: [stats: {time: at, sizes: 1m, keep_for: KEEP}]}";
        config(&mongo, database.name(), &routes.replace("KEEP", keep_for))
    };
    let opgate = Opgate::new(&routes("100d"));
    let (opgate, browser) = tokio::join!(opgate.start(), Browser::start());
    let rows = async |sink: &str| {
        let reply = http().post(opgate.url(&format!("/statistics?route=orders/{sink}"))).send().await;
        reply.unwrap().text().await.unwrap()
    };
    let expected = |rows: &[(&str, i32, &str)]| {
        let row = |(day, count, sum): &(&str, i32, &str)| {
            let slice = date(day).timestamp_millis();
            format!(r#"{{"slice":{slice},"size":"1d","group":{{}},"count":{count},"sums":{{"revenue":{sum}}}}}"#)
        };
        format!("[{}]", Vec::from_iter(rows.iter().map(row)).join(","))
    };

    // 29 March has 23 hours in Berlin.
    let (short_day, next_day) = ("2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z");
    let totals = [decimal("12345678901234567890.01"), 0.1.into(), 0.2.into(), Bson::Null, "9".into(), (-7).into()];
    let times = [short_day, short_day, "2026-03-29T21:59:59Z", short_day, short_day, next_day];
    let documents = totals.into_iter().zip(times).zip(0..);
    orders
        .insert_many(documents.map(|((total, at), id)| doc! {"_id": id, "total": total, "at": date(at)}))
        .await
        .unwrap();
    let first = expected(&[(short_day, 4, "12345678901234567890.31"), (next_day, 1, "-7")]);
    eventually_eq("the sums", first, async || rows("now").await).await;

    opgate.kill();
    orders.update_one(doc! {"_id": 1}, doc! {"$set": {"total": decimal("1.50"), "at": date(next_day)}}).await.unwrap();
    orders.update_one(doc! {"_id": 0}, doc! {"$set": {"paid": true}}).await.unwrap();
    orders.delete_one(doc! {"_id": 0}).await.unwrap();
    opgate.restart().await;
    eventually_eq("the documents", expected(&[(short_day, 2, "0.2"), (next_day, 2, "-5.5")]), async || {
        rows("now").await
    })
    .await;
    let changes = expected(&[(short_day, 4, "12345678901234567890.31"), (next_day, 2, "-5.5")]);
    eventually_eq("the changes", changes, async || rows("changes").await).await;
    for cause in ["the field `total` of `sum` is of type string", "no document to read `total`"] {
        let is_listed = async || opgate.cli(&["dead-letters", "list", "--json"]).await.stdout.contains(cause);
        opgate.until(&format!("the dead letter that says: {cause}"), is_listed).await;
    }

    let range = "from=2026-03-28T23:00:00Z&to=2026-04-02T00:00:00Z";
    browser.open(&opgate.url(&format!("/#/statistics?sink=orders/now&sum=revenue&{range}"))).await;
    browser.wait_for(".chart", "-5.3 revenue").await;
    let cells = browser.texts("td:not(:last-child)").await;
    assert_eq!(cells, ["2026-03-30", "-5.5", "2026-03-29", "0.2"]);
    let fits = "(({y, height}) => y >= 0 && height > 100 && y + height <= 300)(document.querySelector('.chart path').getBBox())";
    assert_eq!(browser.evaluate(fits).await, true);

    let days_ago =
        |days: i64| doc! {"at": DateTime::from_millis(DateTime::now().timestamp_millis() - days * 86_400_000)};
    visits.insert_many([200, 50, 0].map(days_ago)).await.unwrap();
    let buckets = async || post(&opgate, "/statistics?route=visits", json!({})).await.1.as_array().map(Vec::len);
    eventually_eq("the recent buckets", Some(2), buckets).await;
    let state = mongo.client().database(&format!("{}_state", database.name()));
    let pages = state.collection::<Document>("stats.visits.stats.events.counts");
    opgate.write("next.yaml", &routes("10d"));
    let refused = opgate.cli(&["apply", "-c", "next.yaml"]).await;
    assert!(refused.code != 0 && refused.stderr.contains("deletes any counts from before 20"), "{refused:?}");
    assert_eq!(buckets().await, Some(2));
    for (keep_for, flags) in [("10d", &["--force"][..]), ("1y", &[][..])] {
        opgate.write("next.yaml", &routes(keep_for));
        opgate.cli(&[&["apply", "-c", "next.yaml"][..], flags].concat()).await.success();
        eventually_eq("the pages", 1, async || pages.count_documents(doc! {}).await.unwrap()).await;
        assert_eq!(buckets().await, Some(1));
    }
    // A bucket that was deleted does not come back with only its late data.
    visits.insert_many([50, 1].map(days_ago)).await.unwrap();
    eventually_eq("the late visits", 3, async || pages.count_documents(doc! {}).await.unwrap()).await;
    // A query reads a snapshot, which has the pages only once their transaction is committed on a majority.
    eventually_eq("the buckets", Some(2), buckets).await;
}
