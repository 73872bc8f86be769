//! Several deployments in one account, and a process that has the wrong prefix.

use opgate_tests::{Nats, Opgate, Reply, until};

use super::streams;
use crate::operations::{Shop, apply, shows, status};

fn run(shop: &Shop, route: &str, nats: &Nats, prefix: &str) -> Opgate {
    let config = shop.config(&[(route, "")]) + "bus: {max_queue_size: 1MiB}\n";
    Opgate::new(&config).nats(nats).env("OPGATE_NATS_PREFIX", prefix).spawn()
}

#[tokio::test]
async fn deployments_keep_apart_and_a_wrong_prefix_is_noticed() {
    let (nats, shops) = (Nats::start().await, [Shop::open().await, Shop::open().await, Shop::open().await]);
    let [plain, blue, green] =
        [(0, ""), (1, "blue"), (2, "green")].map(|(at, prefix)| run(&shops[at], "orders", &nats, prefix));

    // All three use the same names. Each delivers its own change, and has its own dead letter.
    for (id, (shop, opgate)) in (1..).zip(shops.iter().zip([&plain, &blue, &green])) {
        opgate.ready().await;
        shop.hook.reply_with(|request| Reply::status(if request.json()["key"]["_id"] == 0 { 422 } else { 200 }));
        shop.insert([0, id]).await;
        assert_eq!(shop.ids(1).await, [i64::from(id)]);
        shows(opgate, "/routes/0/dead_letters", 1).await;
    }
    let all = streams(&nats).await;
    assert!(all.contains("opgate~sink~orders~rest") && all.contains("opgate-blue~sink~orders~rest"), "{all:?}");

    // Removing a route deletes its streams, but no others of the same name.
    for (shop, opgate) in [(&shops[0], &plain), (&shops[2], &green)] {
        opgate.cli(&["dead-letters", "discard", "--route", "orders"]).await.success();
        let other = shop.config(&[("other", "")]).replace(".orders", ".other").replace("/other", "/elsewhere");
        apply(opgate, &(other + "bus: {max_queue_size: 1MiB}\n"), &[]).await.success();
    }
    let kept = Vec::from_iter(all.iter().filter(|name| name.contains("blue") && name.contains("orders")).cloned());
    until("only blue's streams of the route", async || {
        Vec::from_iter(streams(&nats).await.into_iter().filter(|name| name.contains("orders"))) == kept
    })
    .await;
    shows(&blue, "/routes/0/dead_letters", 1).await;
    green.stop().await;

    // Blue's file does not replace the config of the deployment without a prefix, and nor does an unrelated one.
    blue.stop().await;
    shops[1].insert([10]).await;
    let revision = status(&plain).await["revision"].clone();
    for (route, message) in [("orders", "start it with `--nats-prefix blue`"), ("new", "it would remove every route")] {
        let refused = run(&shops[1], route, &nats, "");
        assert!(!refused.exited().await.success());
        assert!(refused.logs().contains(message), "{}", refused.logs());
    }
    assert_eq!(status(&plain).await["revision"], revision);
    plain.stop().await;

    let stage = Opgate::stage("router", &nats).env("OPGATE_NATS_PREFIX", "bleu").spawn();
    stage.wait_for_log("a deployment with the prefix `blue`").await;
    stage.stop().await;
    let (mistyped, fix) = (run(&shops[1], "orders", &nats, "bleu"), "restart with `--nats-prefix blue`");
    mistyped.ready().await;
    until("the warning", async || status(&mistyped).await["warnings"].to_string().contains(fix)).await;
    mistyped.wait_for_log(fix).await;
    mistyped.stop().await;

    blue.restart().await;
    assert_eq!(shops[1].ids(2).await, [2, 10]);
    assert!(!status(&blue).await["warnings"].to_string().contains("bleu"));
}
