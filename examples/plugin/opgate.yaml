# Indexes customers through the plugin in server.py.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: customers
    match:
      namespace: shop.customers
    steps:
      - plugin: {url: "${PLUGIN_URL:-http://127.0.0.1:50051}"}
    sinks:
      - elastic:
          url: "${SEARCH_URL:-http://localhost:9200}"
          index: shop-customers
