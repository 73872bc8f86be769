# Appends every change of an order to an audit log.
sources:
  shop: {uri: "${MONGO_URI}"}

routes:
  - name: audit
    match: {namespace: shop.orders}
    sinks:
      - mongo: {uri: "${MONGO_URI}", collection: shop.audit, mode: insert}

tests:
  - name: a delete is logged
    event: {op: delete, db: shop, collection: orders, key: {_id: 7}}
    expect: {audit/mongo: {index: shop.audit}}
