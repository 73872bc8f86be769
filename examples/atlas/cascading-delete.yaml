# Deletes a customer's orders with the customer. Index orders.customerId.
sources:
  shop: {uri: "${MONGO_URI}"}

routes:
  - name: cascade
    match: {namespace: shop.customers, ops: delete}
    sinks:
      - mongo:
          uri: "${MONGO_URI}"
          collection: shop.orders
          mode: update
          script: "e => ({filter: {customerId: e.key._id}, delete: true, many: true})"

tests:
  - name: the orders go too
    event: {op: delete, db: shop, collection: customers, key: {_id: 7}}
    expect:
      cascade/mongo:
        body: {filter: {customerId: 7}, delete: true, many: true}
