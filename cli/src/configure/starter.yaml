# Check this file with `opgate validate --connect`, try it with `opgate test`, and start it with `opgate run`.
sources:
  main:
    # A replica set or a sharded cluster. `read` on the watched database is enough.
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: orders
    match:
      namespace: shop.orders # `*` is a wildcard: "shop.*"
      # ops: [insert, update, replace]
      # query: {status: paid}
      # changed: [status]
    # steps:
    #   - transform: {script: "e => ({order: e.key._id, op: e.op})"}
    sinks:
      - log: {note: an order changed}
      # - rest: {url: "http://localhost:9000/{collection}"}
      # - elastic: {url: "http://localhost:9200", max_sweep: 25%}

tests:
  - name: a new order is logged
    event: {op: insert, db: shop, collection: orders, document: {_id: 1, status: paid}}
    expect:
      orders/log: [{}]
