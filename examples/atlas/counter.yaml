# Counts each customer's orders, exactly once.
sources:
  shop: {uri: "${MONGO_URI}"}

routes:
  - name: count
    match: {namespace: shop.orders, ops: insert}
    sinks:
      - mongo:
          uri: "${MONGO_URI}"
          collection: shop.customers
          mode: update
          script: "e => ({filter: {_id: e.document.customerId}, update: {$inc: {orders: 1}}, upsert: true})"

tests:
  - name: an order is counted
    event: {op: insert, db: shop, collection: orders, document: {_id: 1, customerId: 7}}
    expect:
      count/mongo:
        body: {filter: {_id: 7}, update: {$inc: {orders: 1}}, upsert: true}
  - name: an order without a customer writes nothing
    event: {op: insert, db: shop, collection: orders, document: {_id: 2}}
    expect: {count/mongo: {dead_letter: undefined}}
