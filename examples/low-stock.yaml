# Alerts once when a product runs low, and once when it no longer is.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: low-stock
    match:
      namespace: shop.products
      query: {stock: {$lt: 5}}
      when: [enter, leave]
    steps:
      - transform:
          script: |
            ({key, document, transition}) => ({
              text: transition === "enter"
                ? `${document?.name ?? key._id} is running low`
                : `${document?.name ?? key._id} needs no order any more`,
            })
    sinks:
      - rest:
          url: "${WEBHOOK_URL:-http://localhost:9000}/stock"

tests:
  - name: a product that starts low raises the alert
    event: {op: insert, db: shop, collection: products, document: {_id: 1, name: Kettle, stock: 2}}
    expect:
      low-stock/rest:
        - {method: POST, body: {text: Kettle is running low}}
  - name: one with enough stock does not
    event: {op: insert, db: shop, collection: products, document: {_id: 2, name: Cup, stock: 40}}
