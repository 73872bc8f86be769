//! `mode: update`: each write is made once, never triggers its own route, and is refused alone.

use bson::{Bson, DateTime, Decimal128, Document, doc, oid::ObjectId};
use mongodb::{IndexModel, options::IndexOptions};
use opgate_tests::{Mongo, Nats, Opgate, eventually_eq, opgate, output, until};

use super::{all, dead_letters, expect};

#[tokio::test]
async fn an_increment_is_applied_once_and_its_route_does_not_see_it() {
    let (mongo, nats) = (Mongo::shared().await, Nats::start().await);
    let db = mongo.database();
    let (uri, name, started) = (mongo.uri(), db.name(), jiff::Timestamp::now().to_string());
    let route = |reader: &str| {
        format!(
            "  - name: {reader}
    source: {reader}
    match: {{namespace: {name}.{reader}}}
    backfill: true
    sinks:
      - mongo:
          uri: '{uri}'
          collection: {name}.{reader}
          mode: update
          script: 'e => ({{filter: {{_id: 0}}, update: {{$inc: {{n: 1}}}}}})'
  - name: {reader}-log
    source: {reader}
    match: {{namespace: {name}.{reader}, ops: update}}
    sinks: [mongo: {{uri: '{uri}', collection: '{name}.{{collection}}_log', mode: insert}}]
"
        )
    };
    let readers = ["stream", "oplog"];
    // Each of these stages would remove the session, by which a route knows its own writes.
    let stages = "[{$unset: lsid}, {$project: {lsid: 0, txnNumber: 0}}, \
        {$project: {operationType: 1, ns: 1, documentKey: 1, fullDocument: 1, updateDescription: 1}}, \
        {$replaceWith: {$unsetField: {field: lsid, input: $$ROOT}}}]";
    let stream = format!("{{uri: '{uri}', pipeline: {{stream: {stages}}}}}");
    let sources = format!("sources: {{stream: {stream}, oplog: {{uri: '{uri}', read: oplog}}}}");
    let config = format!("{sources}\nstate: {{database: {name}_state}}\nroutes:\n{}", readers.map(route).concat());
    let insert = async |ids: std::ops::Range<i32>| {
        for reader in readers {
            db.collection(reader).insert_many(ids.clone().map(|id| doc! {"_id": id})).await.unwrap();
        }
    };
    // The other route logs each increment, so a total that has settled is also the length of the log.
    let settled = async |total: i32| {
        for reader in readers {
            let counts = async || {
                let logged =
                    db.collection::<Document>(&format!("{reader}_log")).count_documents(doc! {}).await.unwrap();
                (all(&db, reader).await[0].get_i32("n").ok(), logged)
            };
            eventually_eq(reader, (Some(total), total as u64), counts).await;
        }
    };
    let first = Opgate::new(&config).nats(&nats).start().await;
    until("the backfills to end", async || first.logs().matches("scan finished").count() >= 2).await;
    insert(0..50).await;
    settled(50).await;

    insert(50..300).await;
    first.process().freeze();
    let second = Opgate::new(&config).nats(&nats).start().await;
    insert(300..350).await;
    settled(350).await;
    first.process().thaw();
    insert(350..600).await;
    second.process().kill();
    settled(600).await;

    for reader in readers {
        first.cli(&["seek", reader, &started]).await.success();
    }
    insert(600..601).await;
    settled(601).await;
    first.cli(&["backfill", "stream"]).await.success();
    eventually_eq("one for each read", Some(1202), async || all(&db, "stream").await[0].get_i32("n").ok()).await;
    assert!(dead_letters(&first).await.is_empty());
}

#[tokio::test]
async fn values_keep_their_types_and_a_bad_write_is_a_dead_letter_alone() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let (uri, name) = (mongo.uri(), db.name());
    db.run_command(doc! {"create": "out", "validator": {"bad": {"$exists": false}}}).await.unwrap();
    let (out, unique) = (db.collection::<Document>("out"), IndexOptions::builder().unique(true).sparse(true).build());
    out.create_index(IndexModel::builder().keys(doc! {"email": 1}).options(unique).build()).await.unwrap();
    out.insert_one(doc! {"_id": 0, "email": "taken"}).await.unwrap();
    let script = "e => {
        const d = e.document, hex = d.hex ?? '0'.repeat(24), count = {filter: {_id: 1}, update: {$inc: {n: 1}}, upsert: true};
        return [count, {
          typed: {filter: {_id: d.id}, upsert: true, update: {$set: {at: d.at, raw: d.value, id: ObjectId(hex),
            made: new ObjectId(hex), price: NumberDecimal('1.10')}}},
          set: {filter: {_id: 2}, update: {$set: d.value}, upsert: true},
          value: {filter: {email: d.value}, delete: true},
          spread: {filter: {email: {...d.value}}, delete: true},
          cloned: {filter: {email: JSON.parse(JSON.stringify(d.value ?? 0))}, delete: true},
          date: {filter: {_id: 0, at: new Date(d.at)}, delete: true},
          edited: d.key && {filter: Object.assign(d.key, {at: d.at}), delete: true},
          huge: {filter: {_id: 1}, update: [{$set: {all: {$range: [0, d.value]}}}]},
          empty: {filter: {}, delete: true, many: true},
          path: {filter: {_id: 0}, update: [{$set: {copy: d.value}}]},
        }[d.kind] ?? null];
    }";
    let config = format!(
        "sources: {{shop: {{uri: '{uri}'}}}}\nstate: {{database: {name}_state}}
routes: [{{name: r, match: {{namespace: {name}.in}}, sinks: [mongo: {{uri: '{uri}', collection: {name}.out, mode: update, file: s.js}}]}}]"
    );
    let running = Opgate::new(&config).file("s.js", script).start().await;
    let checked = output({
        let mut command = opgate(&["validate", "--connect"]);
        command.current_dir(running.directory());
        command
    });
    assert!(checked.await.success().stdout.contains("ok: sink r/mongo"));

    let (id, at, evil) = (ObjectId::new(), DateTime::now(), doc! {"$ne": Bson::Null});
    let events = [
        doc! {"kind": "typed", "id": id, "at": at, "hex": id.to_hex(), "value": 5_i64},
        doc! {"kind": "set", "value": {"email": "taken"}},
        doc! {"kind": "value", "value": &evil},
        doc! {"kind": "set", "value": {"bad": "private"}},
        doc! {"kind": "value"},
        doc! {"kind": "spread", "value": &evil},
        doc! {"kind": "cloned", "value": {"$ne": id}},
        doc! {"kind": "date"},
        doc! {"kind": "edited", "key": {"_id": 0}},
        doc! {"kind": "huge", "value": 100_000_000},
        doc! {"kind": "empty"},
        doc! {"kind": "path", "value": "$email"},
    ];
    db.collection("in").insert_many(events).await.unwrap();
    let price = "1.10".parse::<Decimal128>().unwrap();
    let typed = doc! {"_id": id, "at": at, "id": id, "made": id, "price": price, "raw": 5_i64};
    expect(&db, "out", [doc! {"_id": 0, "email": "taken", "copy": "$email"}, doc! {"_id": 1, "n": 3}, typed.clone()])
        .await;
    eventually_eq("the dead letters", 9, async || dead_letters(&running).await.len()).await;
    let letters = serde_json::Value::from(dead_letters(&running).await).to_string();
    for cause in [
        "duplicate key in the index `email_1`",
        "fails the validator",
        "undefined value",
        "act as an operator",
        "is empty",
        "error 146",
    ] {
        assert!(letters.contains(cause), "{cause}: {letters}");
    }
    assert!(!running.logs().contains("private"));

    out.delete_one(doc! {"_id": 0}).await.unwrap();
    running.cli(&["dead-letters", "replay", "--route", "r"]).await;
    expect(&db, "out", [doc! {"_id": 1, "n": 4}, doc! {"_id": 2, "email": "taken"}, typed]).await;
}

#[tokio::test]
async fn a_timer_writes_back_through_mongos_and_a_replay_applies_only_what_is_new() {
    let mongo = Mongo::private().sharded().start().await;
    let (db, uri) = (mongo.client().database("shop"), mongo.uri());
    let config = |least: i32| {
        let sink = |collection: &str, write: &str| {
            format!("[mongo: {{uri: '{uri}', collection: {collection}, mode: update, script: 'e => ({write})'}}]")
        };
        let expire = sink("shop.carts", "{filter: e.key, update: {$inc: {expired: 1}}}");
        let count = sink("totals.carts", "{filter: {_id: 0}, update: {$inc: {n: 1}}, upsert: true}");
        format!(
            "sources: {{shop: {{uri: '{uri}'}}}}\nroutes:
  - {{name: expire, match: {{namespace: shop.carts}}, steps: [timer: {{after: 1s}}], sinks: {expire}}}
  - {{name: count, match: {{namespace: shop.carts, ops: insert, query: {{_id: {{$gte: {least}}}}}}}, sinks: {count}}}"
        )
    };
    let (started, running) = (jiff::Timestamp::now().to_string(), Opgate::run(&config(2)).await);
    db.collection("carts").insert_many([1, 2].map(|id| doc! {"_id": id})).await.unwrap();
    let (totals, expired) = (mongo.client().database("totals"), [1, 2].map(|id| doc! {"_id": id, "expired": 1}));
    expect(&totals, "carts", [doc! {"_id": 0, "n": 1}]).await;
    expect(&db, "carts", expired.clone()).await;

    running.write("opgate.yaml", &config(1));
    running.cli(&["apply", "-c", "opgate.yaml"]).await.success();
    running.cli(&["replay", "count", "--since", &started]).await.success();
    db.collection("carts").insert_one(doc! {"_id": 3}).await.unwrap();
    expect(&db, "carts", [&expired[..], &[doc! {"_id": 3, "expired": 1}]].concat()).await;
    expect(&totals, "carts", [doc! {"_id": 0, "n": 3}]).await;
}

#[tokio::test]
async fn a_write_to_a_joined_collection_refreshes_the_routes_mirror_and_nothing_else() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let (uri, name) = (mongo.uri(), db.name());
    db.collection("customers").insert_one(doc! {"_id": 7, "n": 0}).await.unwrap();
    let _running = Opgate::run(&format!(
        "sources: {{shop: {{uri: '{uri}'}}}}\nstate: {{database: {name}_state}}
routes:
  - name: r
    match: {{namespace: {name}.orders}}
    steps: [join: {{from: customers, local_field: by, as: customer}}]
    sinks:
      - mongo: {{name: copy, uri: '{uri}', collection: {name}.copy, mode: mirror}}
      - mongo:
          uri: '{uri}'
          collection: {name}.customers
          mode: update
          script: 'e => ({{filter: {{_id: e.document.by}}, update: {{$inc: {{n: 1}}}}}})'"
    ))
    .await;
    for count in 1..=2 {
        db.collection("orders").insert_one(doc! {"_id": count, "by": 7}).await.unwrap();
        let copy = |id| doc! {"_id": id, "by": 7, "customer": {"_id": 7, "n": count}};
        expect(&db, "copy", Vec::from_iter((1..=count).map(copy))).await;
    }
    expect(&db, "customers", [doc! {"_id": 7, "n": 2}]).await;
}

#[test]
fn a_loop_between_routes_is_warned_of_and_a_mirror_of_itself_is_refused() {
    let check = |routes: &[(&str, &str, &str)]| {
        let route = |(from, to, mode): &(&str, &str, &str)| {
            format!(
                "{{name: {from}, match: {{namespace: db.{from}}}, sinks: [mongo: {{uri: '${{U}}', collection: db.{to}, mode: {mode}}}]}}"
            )
        };
        let routes = Vec::from_iter(routes.iter().map(route)).join(", ");
        let config = opgate_config::ConfigSource::from_text(
            "test",
            format!("{{sources: {{s: {{uri: '${{U}}'}}}}, routes: [{routes}]}}"),
        );
        opgate_config::Plan::check(&config)
            .map(|plan| plan.warnings.lines().concat())
            .map_err(|problems| problems.to_string())
    };
    assert_eq!(check(&[("a", "a", "insert"), ("b", "a", "insert")]), Ok(String::new()));
    assert!(
        check(&[("a", "b", "insert"), ("b", "c", "mirror"), ("c", "a", "insert")])
            .unwrap()
            .contains("`a` -> `b` -> `c` -> `a`")
    );
    assert!(check(&[("a", "a", "mirror")]).unwrap_err().contains("a collection that it watches"));
}
