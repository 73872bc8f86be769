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
  - name: the alert comes once, and so does its end
    events:
      - {op: insert, db: shop, collection: products, document: {_id: 1, name: Kettle, stock: 6}}
      - {op: update, db: shop, collection: products, key: {_id: 1}, changes: {updated: {stock: 4}}}
      - {op: update, db: shop, collection: products, key: {_id: 1}, changes: {updated: {stock: 3}}}
      - {op: update, db: shop, collection: products, key: {_id: 1}, changes: {updated: {stock: 20}}}
      - {op: delete, db: shop, collection: products, key: {_id: 1}}
    expect:
      low-stock/rest:
        - {body: {text: Kettle is running low}}
        - {body: {text: Kettle needs no order any more}}
