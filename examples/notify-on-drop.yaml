# Calls a webhook when a collection is dropped.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: drops
    match:
      namespace: "shop.*"
      ops: [drop]
    sinks:
      - rest:
          url: "${WEBHOOK_URL:-http://localhost:9000}/dropped/{db}/{collection}"

tests:
  - name: the URL names the collection
    event: {op: drop, db: shop, collection: carts}
    expect:
      drops/rest:
        - {url: "${WEBHOOK_URL:-http://localhost:9000}/dropped/shop/carts"}
