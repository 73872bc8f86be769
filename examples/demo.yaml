# What `cargo xtask demo` runs: a webhook, a search index and a chart, all following one collection.
sources:
  shop:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: paid-orders
    match:
      namespace: shop.orders
      ops: [update]
      changed: [status]
      query: {status: paid}
    steps:
      - transform:
          script: "({document: order}) => ({order: order._id, customer: order.customer, total: order.total})"
    sinks:
      - rest:
          url: "${WEBHOOK_URL:-http://localhost:9000}/paid"

  - name: search
    match:
      namespace: shop.orders
    backfill: true
    sinks:
      - elastic:
          url: "${SEARCH_URL:-http://localhost:9200}"
          index: orders

  - name: sales
    match:
      namespace: shop.orders
    backfill: true
    sinks:
      - stats:
          count: documents
          time: placed
          dimensions: {status: status, product: product, city: city}
          sizes: [1m, 5m, 1h, 1d]
