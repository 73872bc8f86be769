# Sets updatedAt on each product that changes. The route's own writes do not trigger it again.
sources:
  shop: {uri: "${MONGO_URI}"}

routes:
  - name: stamp
    match: {namespace: shop.products, ops: [insert, update, replace]}
    sinks:
      - mongo:
          uri: "${MONGO_URI}"
          collection: shop.products
          mode: update
          script: "e => ({filter: e.key, update: {$set: {updatedAt: e.time}}})"

tests:
  - name: a new product is stamped
    event: {op: insert, db: shop, collection: products, time: "2026-03-01T10:15:00Z", document: {_id: 7}}
    expect:
      stamp/mongo:
        body: {filter: {_id: 7}, update: {$set: {updatedAt: "2026-03-01T10:15:00.000Z"}}}
