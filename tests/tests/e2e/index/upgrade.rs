//! A backfill or a reindex that a release began is finished by today's build.

use bson::doc;
use opgate_tests::{Opgate, Process, Release, until};
use serde_json::json;

use super::{Shop, numbered, proxy::Proxy};

/// Between them, the two sinks have every option that goes into a stored fingerprint.
const SWEPT: &str = "index: DB.swept, id: '{key._id}', routing: all, join: {field: kin, name: \"l'élément\"},
     create: {mappings: {properties: {kin: {type: join, relations: {\"l'élément\": child}}}}}";
const REBUILT: &str = "index: DB.rebuilt, deletes: stateful";

#[tokio::test]
async fn a_backfill_still_ends_in_its_sweep_and_a_reindex_in_its_switch() {
    for release in Release::all() {
        let (shop, data) = (Shop::new().await, tempfile::tempdir().unwrap());
        let (swept, rebuilt) = (Proxy::before(&shop.search).await, Proxy::before(&shop.search).await);
        let route = |name: &str, proxy: &Proxy, options: &str| {
            let sink = format!("{{elastic: {{url: ['{0}', '{0}/'], {options}}}}}", proxy.url());
            format!("{{name: {name}, backfill: true, match: {{namespace: 'DB.${{NAME}}'}}, sinks: [{sink}]}}")
        };
        let config = shop.config("", &[&route("swept", &swept, SWEPT), &route("rebuilt", &rebuilt, REBUILT)]);
        let run = || Opgate::new(&config).env("NAME", "items").arg("--data-dir").arg(data.path().to_str().unwrap());
        let holds = async |count| until("the copies", async || shop.copies("swept").await.len() == count).await;
        shop.insert("items", numbered(0..2)).await;
        let old = run().release(&release).start().await;
        shop.mirrors("rebuilt", "items", doc! {}).await;
        holds(2).await;

        // As a copy whose delete was missed.
        let version = 1_500_000_000_u64 << 32;
        let stale = format!("DB.swept/_doc/9?routing=all&refresh=true&version_type=external&version={version}");
        swept.rules().stop_at = Some(".swept");
        shop.request("PUT", &stale, json!({"n": 9})).await;
        old.cli(&["backfill", "swept"]).await.success();
        until("a write of the backfill", async || swept.rules().stop_at.is_none()).await;
        rebuilt.rules().stop_at = Some("--r");
        let _reindex = Process::spawn("reindex", old.cli_command(&["reindex", "rebuilt"]));
        until("a write to the new index", async || rebuilt.rules().stop_at.is_none()).await;
        old.kill();

        swept.allow(usize::MAX);
        rebuilt.allow(usize::MAX);
        let new = run().start().await;
        new.wait_for_log("switched to the rebuilt index").await;
        new.wait_for_log("swept the index after a backfill").await;
        holds(2).await;
        assert!(!new.logs().contains("not sweeping"), "{}", new.logs());
    }
}
