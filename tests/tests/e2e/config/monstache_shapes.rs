//! Configs of the shapes that monstache's users write fill the right index, at once or after a decision.
//!
//! Each file in `shapes` has the keys and the kind of script of one published config, except `routed` and `typed`.

use bson::{doc, oid::ObjectId};
use opgate_tests::{fixture, opgate, output, until};
use serde_json::json;

use super::{
    monstache::{Shop, import},
    opgate_on,
};

/// Checks that the imported config is invalid for this reason, and returns it without its `undecided` list.
async fn decided(name: &str, reason: &str) -> String {
    let yaml = import(name).await;
    let output = opgate_on("opgate.yaml", &yaml, &["validate"]).await;
    assert!(output.code == 2 && output.stderr.contains("undecided: ") && output.stderr.contains(reason), "{output:?}");
    yaml.split("\nundecided:").next().unwrap().to_owned()
}

#[tokio::test]
async fn scripts_with_index_as_update() {
    let shop = Shop::private().await;
    shop.insert("books", doc! {"_id": 1, "title": "Emma", "year": 1815, "cost": 3}).await;
    let opgate = shop.import_and_run("shapes/picked.toml").await;
    shop.holds("shop-books", json!({"1": {"title": "Emma", "year": 1815}})).await;
    let path = shop.index("shop-books/_update/1?retry_on_conflict=9");
    assert_eq!(shop.search.request("POST", &path, json!({"doc": {"rank": 2}})).await.0, 200);
    shop.collection("books").update_one(doc! {"_id": 1}, doc! {"$unset": {"year": 1}}).await.unwrap();
    shop.holds("shop-books", json!({"1": {"title": "Emma", "rank": 2}})).await;
    drop(opgate);

    let critic = ObjectId::new();
    shop.insert("critics", doc! {"_id": critic, "alias": "Q", "mail": "q@example.com"}).await;
    let opgate = shop.import_and_run("shapes/joined.toml").await;
    shop.insert("reviews", doc! {"_id": 1, "critic": critic, "votes": [1, 1]}).await;
    shop.holds("shop-reviews", json!({"1": {"critic": {"alias": "Q"}, "stars": 2}})).await;
    shop.delete("reviews", 1).await;
    shop.holds("shop-reviews", json!({})).await;
    drop(opgate);

    shop.insert("seeds", doc! {"_id": 1, "plant": "leek", "cost": 1}).await;
    let step = "  - transform: {script: 'e => ({...e.document, oplog_date: e.time})'}\n  sinks:\n";
    let config = decided("shapes/stamped.toml", "index-oplog-time").await.replace("  sinks:\n", step);
    let _opgate = shop.opgate(&config).start().await;
    let seed = async || shop.search.documents(&shop.index("shop.seeds")).await.remove("1").unwrap_or_default();
    until("the seed", async || seed().await["plant"] == "leek").await;
    let seed = seed().await;
    assert!(seed["oplog_date"].is_string() && seed["cost"].is_null(), "{seed}");
}

#[tokio::test]
async fn direct_reads_and_a_go_plugin() {
    let shop = Shop::private().await;
    for collection in ["films", "studios", "maps", "Globes"] {
        shop.insert(collection, doc! {"_id": 1, "n": 1}).await;
    }
    let opgate = shop.import_and_run("shapes/partly.toml").await;
    shop.set("films", 1, doc! {"n": 2}).await;
    shop.holds("shop.films", json!({"1": {"n": 2}})).await;
    shop.holds("shop.studios", json!({"1": {"n": 1}})).await;
    shop.insert("sums", doc! {"_id": 2, "n": 1}).await;
    shop.holds("shop.sums", json!({"2": {"n": 1}})).await;
    drop(opgate);

    let config = import("shapes/exported.toml").await;
    assert!(config.contains("opgate run --once"));
    let opgate = shop.opgate(&config).arg("--once").spawn();
    assert!(opgate.exited().await.success(), "{}", opgate.logs());
    for index in ["shop-maps", "shop.globes"] {
        assert_eq!(json!(shop.search.documents(&shop.index(index)).await), json!({"1": {"n": 1}}));
    }

    let step = "  steps: [map: {script: 'doc => ({twice: doc.n * 2})'}]\n  sinks:\n";
    let config = decided("shapes/plugin.toml", "mapper-plugin-path").await.replace("  sinks:\n", step);
    let _opgate = shop.opgate(&config).start().await;
    shop.insert("sums", doc! {"_id": 1, "n": 4}).await;
    shop.holds("shop.sums", json!({"1": {"twice": 8}, "2": {"twice": 2}})).await;
}

#[tokio::test]
async fn relations_through_a_view_and_by_a_hex_string() {
    let shop = Shop::open().await;
    let songs = doc! {"$lookup": {"from": "songs", "localField": "tracks", "foreignField": "_id", "as": "songs"}};
    let pipeline = vec![songs, doc! {"$project": {"songs": "$songs.name"}}];
    shop.db.run_command(doc! {"create": "sleeves", "viewOn": "albums", "pipeline": pipeline}).await.unwrap();
    let opgate = shop.import_and_run("shapes/chained.toml").await;
    shop.insert("albums", doc! {"_id": 1, "tracks": [5]}).await;
    shop.holds("shop-music", json!({"1": {"songs": []}})).await;
    shop.insert("songs", doc! {"_id": 5, "name": "Air"}).await;
    shop.holds("shop-music", json!({"1": {"songs": ["Air"]}})).await;
    shop.delete("albums", 1).await;
    shop.holds("shop-music", json!({})).await;
    drop(opgate);

    let (owner, _opgate) = (ObjectId::new(), shop.import_and_run("shapes/typed.toml").await);
    shop.insert("owners", doc! {"_id": owner, "town": "Ely"}).await;
    shop.insert("pets", doc! {"_id": 1, "owner": owner.to_hex()}).await;
    shop.holds("shop.pets", json!({"1": {"town": "Ely"}})).await;
    shop.collection("owners").update_one(doc! {}, doc! {"$set": {"town": "Rye"}}).await.unwrap();
    shop.holds("shop.pets", json!({"1": {"town": "Rye"}})).await;
}

#[tokio::test]
async fn a_routed_view_and_collections_that_share_an_index() {
    let shop = Shop::open().await;
    shop.insert("courses", doc! {"_id": 1, "code": "s", "label": "Soup"}).await;
    shop.insert("dishes", doc! {"_id": "leek", "course": "s"}).await;
    let courses = doc! {"$lookup": {"from": "courses", "localField": "course", "foreignField": "code", "as": "of"}};
    let pipeline = vec![courses, doc! {"$project": {"of": "$of.label"}}];
    shop.db.run_command(doc! {"create": "menu", "viewOn": "dishes", "pipeline": pipeline}).await.unwrap();
    let opgate = shop.import_and_run("shapes/menus.toml").await;
    shop.holds("shop-menu", json!({"leek": {"of": ["Soup"], "recent": true}})).await;
    shop.set("courses", 1, doc! {"label": "Broth"}).await;
    shop.holds("shop-menu", json!({"leek": {"of": ["Broth"], "recent": true}})).await;
    shop.collection("dishes").delete_one(doc! {}).await.unwrap();
    shop.holds("shop-menu", json!({})).await;
    drop(opgate);

    shop.insert("Oaks", doc! {"_id": 1, "age": 90}).await;
    shop.insert("Elms", doc! {"_id": 2, "age": 40}).await;
    let _opgate = shop.import_and_run("shapes/pooled.toml").await;
    shop.holds("shop-trees", json!({"1": {"age": 90}, "2": {"age": 40}})).await;
    shop.insert("Yews", doc! {"_id": 3, "age": 700}).await;
    shop.delete("Elms", 2).await;
    shop.holds("shop-trees", json!({"1": {"age": 90}, "3": {"age": 700}})).await;
}

#[tokio::test]
async fn a_scan_keeps_what_a_filter_skips_and_what_was_renamed_away() {
    let shop = Shop::open().await;
    shop.insert("prices", doc! {"_id": 1, "fresh": true}).await;
    let opgate = shop.import_and_run("followed.toml").await;
    shop.holds("shop.prices", json!({"1": {"fresh": true}})).await;
    shop.set("prices", 1, doc! {"fresh": false}).await;
    shop.insert("drafts", doc! {"_id": 1}).await;
    shop.holds("shop.drafts", json!({"1": {}})).await;

    // The new name is followed too, so its route is scanned.
    let rename = doc! {"renameCollection": shop.index("shop.drafts"), "to": shop.index("shop.final")};
    shop.mongo.client().database("admin").run_command(rename).await.unwrap();
    shop.holds("shop.final", json!({"1": {}})).await;
    let prices = shop.index("shop-prices");
    opgate.cli(&["backfill", &prices]).await.success();
    // A verify ends after the scans before it, and finds no copy to be extra.
    for route in [&prices, shop.db.name()] {
        opgate.cli(&["verify", route]).await.success();
    }
    shop.holds("shop.prices", json!({"1": {"fresh": true}})).await;
    shop.holds("shop.drafts", json!({"1": {}})).await;
}

#[tokio::test]
async fn a_computed_index_needs_a_decision_unless_it_is_backfilled() {
    let script = "[[script]]\nnamespace = 'a.b'\nrouting = true\n\
                  script = 'module.exports = function(d) { d._meta_monstache = {index: d.kind}; return d; }'";
    for (keys, is_undecided) in [("", true), ("direct-read-namespaces = ['a.b']\n", false)] {
        let output = opgate_on("m.toml", &[keys, script].concat(), &["import", "monstache", "m.toml"]).await.success();
        assert_eq!(output.stdout.contains("\nundecided:"), is_undecided, "{}", output.stdout);
    }
}

#[tokio::test]
async fn scripts_that_choose_the_index_or_the_routing() {
    let shop = Shop::open().await;
    let unrelated = shop.index("shop.invoices/_doc/1?refresh=true");
    assert_eq!(shop.search.request("PUT", &unrelated, json!({"due": 1})).await.0, 201);
    let config = decided("shapes/yearly.toml", "Go's method `Year`").await.replace(".Year()", ".getUTCFullYear()");
    assert!(config.contains("shop.trips,shop-trips-*") && config.contains("max_sweep: 25%"), "{config}");
    let opgate = shop.opgate(&config).start().await;
    shop.insert("trips", doc! {"_id": 1, "to": "Oslo", "left": bson::DateTime::from_millis(0)}).await;
    shop.holds("shop-trips-1970", json!({"1": {"to": "Oslo"}})).await;
    shop.delete("trips", 1).await;
    shop.holds("shop-trips-1970", json!({})).await;
    drop(opgate);

    let _opgate = shop.import_and_run("shapes/routed.toml").await;
    shop.insert("rooms", doc! {"_id": 1, "hotel": "h7", "beds": 2}).await;
    shop.holds("shop.rooms", json!({"1": {"beds": 2}})).await;
    assert_eq!(shop.search.hits(&shop.index("shop.rooms")).await[0]["_routing"], "h7");
    shop.set("rooms", 1, doc! {"closed": true}).await;
    shop.holds("shop.rooms", json!({})).await;
    shop.set("rooms", 1, doc! {"closed": false}).await;
    shop.holds("shop.rooms", json!({"1": {"beds": 2, "closed": false}})).await;
    shop.delete("rooms", 1).await;
    shop.holds("shop.rooms", json!({})).await;
    shop.holds("shop.invoices", json!({"1": {"due": 1}})).await;
}

#[tokio::test]
async fn templates_filters_results_and_renames_mean_what_they_did() {
    assert!(!decided("meanings.toml", "the template needs DELETES").await.contains("CONNECTIONS"));
    let mut command = opgate(&["import", "monstache", "meanings.toml"]);
    command.current_dir(fixture("monstache")).env("DELETES", "0").env("MODE", "test");
    let (shop, config) = (Shop::open().await, output(command).await.success().stdout);
    assert!(config.contains("verify: false") && !config.contains("shop.other"), "{config}");
    let _opgate = shop.opgate(&config).env("NOTES", &shop.index("shop.notes")).start().await;

    shop.insert("prices", doc! {"_id": 1, "price": 1}).await;
    shop.set("prices", 1, doc! {"price": 2}).await;
    shop.holds("shop.prices", json!({"1": {"price": 2}})).await;
    shop.set("prices", 1, doc! {"views": 1}).await;
    // A rename is handled after all earlier events of its route, and before all later ones.
    let rename = doc! {"renameCollection": shop.index("shop.prices"), "to": shop.index("shop.old")};
    shop.mongo.client().database("admin").run_command(rename).await.unwrap();
    shop.insert("prices", doc! {"_id": 2, "price": 5}).await;
    shop.holds("shop.prices", json!({"1": {"price": 2}, "2": {"price": 5}})).await;

    for note in [doc! {"_id": 1}, doc! {"_id": 2, "hidden": true}, doc! {"_id": 3, "plain": true}] {
        shop.insert("notes", note).await;
    }
    shop.insert("notes", doc! {"_id": 4, "frozen": true}).await;
    shop.holds("shop.notes", json!({"1": {}, "3": {"plain": true}})).await;
    shop.set("notes", 1, doc! {"hidden": true}).await;
    shop.holds("shop.notes", json!({"3": {"plain": true}})).await;
}
