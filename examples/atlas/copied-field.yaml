# Keeps the customer's name current in each of their orders. Index orders.customerId.
sources:
  shop: {uri: "${MONGO_URI}"}

routes:
  - name: names
    match: {namespace: shop.customers, ops: [update, replace], changed: name}
    sinks:
      - mongo:
          uri: "${MONGO_URI}"
          collection: shop.orders
          mode: update
          # An update has no document if the customer has been deleted since.
          script: |
            e => e.document && {
              filter: {customerId: e.key._id},
              update: {$set: {customerName: e.document.name ?? null}},
              many: true,
            }

tests:
  - name: a new name is copied
    event: {op: update, db: shop, collection: customers, document: {_id: 7, name: Ada}, changes: {updated: {name: Ada}}}
    expect:
      names/mongo:
        body: {filter: {customerId: 7}, update: {$set: {customerName: Ada}}, many: true}
