# Keeps a search index equal to a collection, through a script.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: products
    match:
      namespace: shop.products
    backfill: true
    steps:
      - map: {file: product.js}
    sinks:
      - elastic:
          url: "${SEARCH_URL:-http://localhost:9200}"
          index: shop-products

tests:
  - name: a product is indexed without its cost
    event: {op: insert, db: shop, collection: products, document: {_id: 1, name: Kettle, cents: 2450, cost: 900}}
    expect:
      products/elastic:
        - {index: shop-products, id: "1", body: {name: Kettle, price: 24.5}}
  - name: a hidden product leaves the index
    event: {op: update, db: shop, collection: products, document: {_id: 1, name: Kettle, hidden: true}}
    expect:
      products/elastic:
        - {id: "1", removed: true}
