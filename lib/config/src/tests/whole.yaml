sources:
  shop:
    uri: ${MONGO_URI}
    before: true
    start: 2026-03-01T10:15:00+01:00
    pipeline: {stream: [{$match: {fullDocument.a: 1}}], read: []}
    relate:
      - {from: shop.customers, from_field: _id, to: shop.orders, to_field: customerId}
state: {uri: "${STATE_URI}", database: opgate}
bus: {replicas: 3, max_queue_size: 16MiB}
routes:
  - name: paid
    match:
      namespace: [shop.orders, "shop.archive_*"]
      ops: all
      query: {at: {$gte: {$date: "2026-01-01T00:00:00Z"}}, n: {$numberLong: 5}}
      ids: [42, 123456789012345678901234, {$oid: 66f1c0ffee0000000000002a}]
      changed: [status]
    backfill: true
    steps:
      - full_document
      - lookup: {from: customers, local_field: customerId, as: customer}
      - call_once: {url: "${SEARCH}/orders", body: {settings: {number_of_shards: 2}}}
      - plugin: {url: "http://localhost:50051"}
    sinks:
      - rest: &hook {url: "${HOOK}/{collection}", rate_limit: 30/m, secret: ["${NEW}", "${OLD:-}"], headers: {X-N: 1}}
      - name: second
        rest: {<<: *hook, method: put, batch: {max_events: "${UNSET_BATCH:-50}"}}
      - elastic: {name: search, url: ["http://a:9200", "http://${HOST}:9200"], patches: {}}
      - stats: {dimensions: {client: client.id}}
      - log:
tests:
  - name: an update
    event: {op: update, db: shop, collection: orders, document: {_id: 1}, changes: {updated: {a.b: .inf}}}
    expect:
      paid/rest: [{body: null, method: post}, {dead_letter: true}]
