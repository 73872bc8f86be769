# On an update in any collection that matches a regex, PUTs the changes to a base URL with the collection's name appended.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"
    documents: none # the changes are enough, so nothing is looked up

routes:
  - name: stock
    match:
      namespace_regex: '^shop\.stock_'
      ops: [update]
    steps:
      - transform: {script: "e => ({id: e.key._id, set: e.changes.updated, unset: e.changes.removed})"}
    sinks:
      - rest:
          method: PUT
          url: "${WEBHOOK_URL:-http://localhost:9000}/api/{collection}"

tests:
  - name: only what changed is sent
    event: {op: update, db: shop, collection: stock_oslo, key: {_id: 7}, changes: {updated: {count: 3}}}
    expect:
      stock/rest:
        - method: PUT
          url: "${WEBHOOK_URL:-http://localhost:9000}/api/stock_oslo"
          body: {id: 7, set: {count: 3}, unset: []}
