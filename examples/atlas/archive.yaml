# Keeps each deleted order. It needs MongoDB 6.0, and pre-images:
#   db.runCommand({collMod: "orders", changeStreamPreAndPostImages: {enabled: true}})
sources:
  shop: {uri: "${MONGO_URI}", before: true}

routes:
  - name: archive
    match: {namespace: shop.orders, ops: delete}
    steps:
      - transform:
          script: |
            e => {
              if (!e.before) throw new Error("the order has no pre-image");
              return {deletedAt: e.time, order: e.before};
            }
    sinks:
      - mongo: {uri: "${MONGO_URI}", collection: shop.deleted_orders, mode: insert}

tests:
  - name: a deleted order is kept
    event: {op: delete, db: shop, collection: orders, time: "2026-03-01T10:15:00Z", before: {_id: 7, total: 12}}
    expect:
      archive/mongo:
        body: {deletedAt: "2026-03-01T10:15:00.000Z", order: {_id: 7, total: 12}}
