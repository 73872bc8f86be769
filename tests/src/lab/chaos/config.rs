//! The config under test, and its revisions.

use super::streams::{KAFKA, NATS};

/// The routes whose webhooks the ledger judges. `stream` always has steps; `oplog` gains and loses them.
pub const JUDGED: [&str; 2] = ["stream", "oplog"];
/// No job touches this index, so nothing can repair a change that it missed.
pub const MIRROR: &str = "mirror";
/// The index that is backfilled, rebuilt, and refreshed through its join.
pub const JOINED: &str = "joined";
/// The route, database and collection in which a `mongo` sink counts every change with `$inc`.
pub const TOTAL: &str = "total";
/// The route, source and database of the bad documents.
pub const PICKY: &str = "picky";

/// Each revision differs from the one before in a route's steps, a sink's options and the set of routes.
pub fn revision(number: u32) -> String {
    let (batch, odd) = ([500, 100, 1000][number as usize % 3], number % 2 == 1);
    let sink = |path: &str| format!("{{rest: {{url: '${{WEBHOOK_URL}}/{path}', batch: {{max_events: {batch}}}}}}}");
    let changes = "{namespace: shop.orders, ops: [insert, update, replace, delete]}";
    let steps = if odd { "{filter: {script: 'doc => true'}}" } else { "" };
    let mut config = format!(
        "sources:
  stream:
    uri: '${{MONGO_URI}}'
    relate: [{{from: shop.tiers, to: shop.orders, to_field: n}}]
  oplog: {{uri: '${{MONGO_URI}}', read: oplog}}
  {PICKY}: {{uri: '${{MONGO_URI}}'}}
  triggers: {{uri: '${{MONGO_URI}}'}}
state: {{uri: '${{MONGO_URI}}'}}
bus: {{replicas: 3, max_queue_size: 128MiB}}
routes:
  - {{name: stream, source: stream, match: {changes}, steps: [{{transform: {{script: 'e => e'}}}}], sinks: [{}]}}
  - {{name: oplog, source: oplog, match: {changes}, steps: [{steps}], sinks: [{}]}}
  - {{name: counts, source: oplog, match: {changes}, sinks: [{{stats: {{}}}}]}}
  - name: sums
    source: oplog
    match: {{namespace: shop.orders, ops: insert}}
    sinks: [stats: {{sum: {{ids: _id}}, sizes: [1d], timezone: Asia/Kolkata, keep_for: 7d}}]
  - {{name: {KAFKA}, source: stream, match: {changes}, sinks: [{{kafka: {{brokers: '${{KAFKA}}', topic: {KAFKA}}}}}]}}
  - {{name: {NATS}, source: oplog, match: {changes}, sinks: [{{nats: {{url: '${{EVENTS_NATS}}', subject: '{NATS}.{{op}}'}}}}]}}
  - name: {TOTAL}
    source: stream
    match: {changes}
    sinks:
      - mongo:
          uri: '${{MONGO_URI}}'
          collection: {TOTAL}.{TOTAL}
          mode: update
          script: 'e => ({{filter: {{_id: e.id.slice(0, 3)}}, update: {{$inc: {{n: 1}}}}, upsert: true}})'
  - name: {MIRROR}
    source: oplog
    match: {{namespace: shop.orders}}
    sinks: [{{elastic: {{url: '${{SEARCH_URL}}', index: {MIRROR}}}}}]
  - name: {JOINED}
    source: stream
    match: {{namespace: shop.orders}}
    steps: [{{lookup: {{from: tiers, local_field: n, as: tier}}}}]
    sinks: [{{elastic: {{url: '${{SEARCH_URL}}', index: {JOINED}, create: {{settings: {{number_of_replicas: 0}}}}}}}}]
  - name: {PICKY}
    source: {PICKY}
    match: {{namespace: {PICKY}.orders}}
    # With this padding, 2 s of changes behind a bad document fill the runner's window.
    steps: [{{transform: {{script: 'e => ({{...e, padding: \"x\".repeat(20000)}})'}}}}]
    sinks: [{{rest: {{url: '${{PICKY_URL}}', batch: {{max_events: 10}}, retry: {{for: 4s}}}}}}]
",
        sink(JUDGED[0]),
        sink(JUDGED[1]),
    );
    config += &super::holding::routes(number);
    config += super::triggers::ROUTES;
    config += super::bulk::ROUTES;
    if odd {
        let extra = sink("extra");
        config += &format!(
            "  - {{name: extra, source: stream, match: {{namespace: shop.orders, ops: delete}}, sinks: [{extra}]}}\n"
        );
    }
    config
}
