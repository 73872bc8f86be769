//! `transform`, `map` and `filter`, with monstache's helpers, and the limits of a script.

use std::collections::BTreeMap;

use bson::{Binary, doc, oid::ObjectId, spec::BinarySubtype};
use opgate_tests::{Opgate, Search, eventually_eq};
use serde_json::{Value, json};

use super::{Shop, dead_letters};

const HEX: &str = "66f1c0ffee0000000000002a";

#[tokio::test]
async fn a_script_that_fails_makes_a_dead_letter_and_never_a_delete() {
    let (shop, search) = (Shop::open().await, Search::shared());
    let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    steps: [{map: {file: order.js, timeout: 300ms, max_memory: 4MiB}}]
    sinks: [$INDEX]";
    let script = "module.exports = function (doc) {
        if (doc.act == 'loop') for (;;);
        if (doc.act == 'hoard') for (const all = []; ; ) all.push(new ArrayBuffer(1e6));
        if (doc.act == 'throw') throw new Error('no such thing');
        if (doc.act == 'forget') return;
        return {coupon: findOne({code: doc.code}, {collection: 'coupons'}).off};
    }";
    let opgate = Opgate::new(&shop.config("", routes)).file("order.js", script).start().await;
    let (orders, indexed) = (shop.collection("orders"), async || search.documents(shop.database.name()).await);
    let all = |ids: &[&str]| ids.iter().map(|id| (id.to_string(), json!({"coupon": 5}))).collect::<BTreeMap<_, _>>();
    let acts = [("loop", "`timeout`"), ("hoard", "`max_memory`"), ("throw", "thing (line 4)"), ("forget", "undefined")];
    shop.collection("coupons").insert_one(doc! {"code": HEX, "off": 5}).await.unwrap();
    orders.insert_many(acts.map(|(act, _)| doc! {"_id": act, "code": HEX})).await.unwrap();
    eventually_eq("the orders", all(&["loop", "hoard", "throw", "forget"]), indexed).await;

    orders.update_many(doc! {}, vec![doc! {"$set": {"act": "$_id"}}]).await.unwrap();
    orders.insert_one(doc! {"_id": "next", "code": HEX}).await.unwrap();
    let letters = dead_letters(&opgate, acts.len()).await;
    for (act, cause) in acts {
        let letter = letters.iter().find(|letter| letter["key"].to_string().contains(act)).expect(act);
        assert!(letter["cause"].as_str().unwrap().contains(cause), "{letter}");
    }
    eventually_eq("every order", all(&["loop", "hoard", "throw", "forget", "next"]), indexed).await;
}

#[tokio::test]
async fn the_helpers_read_mongodb_and_steps_feed_each_other() {
    let shop = Shop::open().await;
    let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    steps:
      - filter: {script: '(doc, ns, update) => !update.updatedFields?.quiet'}
      - map: {file: order.js}
      - transform: {script: 'e => e.op == \"delete\" ? null : e.document', ignore_null: true}
      - transform: {script: 'e => ({op: e.op, ...e.payload})'}
    sinks: [{rest: {url: '$HOOK/orders'}}]";
    let script = "module.exports = function (doc, ns) {
        console.log('mapping', {id: doc._id});
        var lines = {database: ns.split('.')[0], collection: 'lines'};
        return {
            customer: findId(doc.customer, {collection: 'customers', select: {name: 1, _id: 0}}),
            nobody: findOne({name: 'nobody'}, {collection: 'customers'}),
            dearest: _.pluck(find({order: doc._id}, _.extend({sort: {price: -1}, limit: 2}, lines)), 'price'),
            total: pipe([{$match: {order: doc._id}}, {$group: {_id: 0, sum: {$sum: '$price'}}}], lines)[0].sum,
            token: stringFromBinData(doc.token),
        };
    }";
    let opgate = Opgate::new(&shop.config("", routes)).file("order.js", script).start().await;
    let (orders, customer) = (shop.collection("orders"), ObjectId::parse_str(HEX).unwrap());
    shop.collection("customers").insert_one(doc! {"_id": customer, "name": "Ada", "card": 4111}).await.unwrap();
    shop.collection("lines").insert_many([3, 9, 5].map(|price| doc! {"order": 1, "price": price})).await.unwrap();
    let token = Binary { subtype: BinarySubtype::Uuid, bytes: (0..16).collect() };
    let order = doc! {"_id": 1, "customer": customer, "token": token};
    orders.insert_one(&order).await.unwrap();
    orders.update_one(doc! {}, doc! {"$set": {"quiet": true}}).await.unwrap();
    orders.delete_one(doc! {}).await.unwrap();
    orders.insert_one(&order).await.unwrap();

    let expected = json!({
        "op": "insert", "customer": {"name": "Ada"}, "nobody": null, "dearest": [9, 5], "total": 17,
        "token": "00010203-0405-0607-0809-0a0b0c0d0e0f",
    });
    assert_eq!(shop.bodies("/orders", 2).await, [expected.clone(), expected]);
    opgate.wait_for_log(r#"mapping {"id":1}"#).await;
}

#[tokio::test]
async fn meta_monstache_places_a_document_and_a_delete_finds_it_there() {
    let (shop, search) = (Shop::open().await, Search::shared());
    let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    steps: [{map: {file: order.js}}]
    sinks: [$INDEX]";
    let script = "module.exports = function (doc, ns) {
        if (doc.hidden) return false;
        doc._meta_monstache = {index: ns.replace('.', '-'), id: 'o' + doc._id, routing: doc.shop, skip: doc.skip};
        return doc;
    }";
    let _opgate = Opgate::new(&shop.config("", routes)).file("order.js", script).start().await;
    let (orders, index) = (shop.collection("orders"), format!("{}-orders", shop.database.name()));
    let placed = async || {
        let hits = search.hits(&index).await;
        let mut hits: Vec<Value> =
            hits.iter().map(|hit| json!([hit["_id"], hit["_routing"], hit["_source"]])).collect();
        hits.sort_by_key(Value::to_string);
        hits
    };
    let at = |id: &str, shop: &str| json!([id, shop, {"shop": shop}]);
    orders.insert_many((1..=4).map(|id| doc! {"_id": id, "shop": "a"})).await.unwrap();
    eventually_eq("the orders", ["o1", "o2", "o3", "o4"].map(|id| at(id, "a")).to_vec(), placed).await;

    for (id, change) in [(1, doc! {"skip": true}), (2, doc! {"hidden": true}), (3, doc! {"shop": "b"})] {
        orders.update_one(doc! {"_id": id}, doc! {"$set": change}).await.unwrap();
    }
    orders.delete_one(doc! {"_id": 4}).await.unwrap();
    eventually_eq("one kept and one moved", vec![at("o1", "a"), at("o3", "b")], placed).await;
}
