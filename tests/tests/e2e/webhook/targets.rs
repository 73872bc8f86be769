//! Scripts that choose the requests.

use std::collections::BTreeSet;

use bson::{Bson, doc};
use opgate_tests::Webhook;

use super::{Shop, dead_letters};

#[tokio::test]
async fn a_script_makes_none_one_or_several_requests_and_only_to_allowed_hosts() {
    let (shop, unlisted) = (Shop::open().await, Webhook::start().await);
    let (hook, other) = (shop.hook.url(), unlisted.url());
    let host = hook.trim_start_matches("http://");
    let opgate =
        shop.run(&format!("target: {{script: 'e => e.document.to', allow_hosts: ['{host}']}}, concurrency: 1")).await;
    let to = |url: String| doc! {"url": url};

    shop.insert([
        doc! {"to": Bson::Null},
        doc! {"to": []},
        doc! {"to": to(format!("{other}/another-port"))},
        doc! {"to": to(other.replace("//", &format!("//{host}@")))},
        doc! {"to": [to(format!("{hook}/checked-before-any-is-sent")), to(other.clone())]},
        doc! {"to": to(hook.replace("http", "ftp"))},
        doc! {"to": {"url": &hook, "verb": "CONNECT"}},
        doc! {"returns": "undefined"},
        doc! {"to": {"url": format!("{hook}/one"), "verb": "put"}},
        doc! {"to": [to(format!("{hook}/twice")), to(format!("{hook}/twice")), {"url": format!("{hook}/last"), "verb": "GET"}]},
    ])
    .await;

    let requests = shop.hook.wait_accepted(4).await;
    let seen: Vec<_> = requests.iter().map(|request| format!("{} {}", request.method, request.path)).collect();
    assert_eq!(seen, ["PUT /one", "POST /twice", "POST /twice", "GET /last"]);
    assert_eq!(requests.iter().map(|request| request.header("webhook-id").unwrap()).collect::<BTreeSet<_>>().len(), 4);
    let letters = dead_letters(&opgate, 6).await;
    let unallowed = letters.iter().filter(|letter| letter["cause"].as_str().unwrap().contains("allow_hosts"));
    assert_eq!((letters.len(), unallowed.count()), (6, 3), "{letters:?}");
    assert!(unlisted.requests().is_empty());
}

#[tokio::test]
async fn a_script_can_look_its_subscribers_up() {
    let shop = Shop::open().await;
    let subscribers = ["a", "b"].map(|path| doc! {"url": format!("{}/{path}", shop.hook.url())});
    shop.db.collection("subscribers").insert_many(subscribers).await.unwrap();
    let script = r#"e => find({}, {collection: "subscribers", sort: {url: 1}}).map(({url}) => ({url}))"#;
    let _opgate =
        shop.run(&format!("target: {{script: '{script}', allow_hosts: 127.0.0.1}}, batch: {{max_events: 9}}")).await;

    shop.insert([doc! {"_id": 1}]).await;

    let requests = shop.hook.wait_accepted(2).await;
    assert_eq!(requests.iter().map(|request| &*request.path).collect::<Vec<_>>(), ["/a", "/b"]);
    assert_eq!(requests[1].json()[0]["key"]["_id"], 1);
}
