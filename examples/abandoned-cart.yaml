# Posts each cart that is still open 30 minutes after its last change.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: abandoned-carts
    match: {namespace: shop.carts, query: {status: open}}
    steps:
      - timer: {after: 30m}
      - transform: {script: "e => ({email: e.document.email, items: e.document.items})"}
    sinks:
      - rest: {url: "${WEBHOOK_URL:-http://localhost:9000}/abandoned"}

tests:
  - name: a cart that is left is posted once, as it is then
    events:
      - {op: insert, db: shop, collection: carts, document: {_id: 1, status: open, email: ada@example.com, items: 1}}
      - wait: 20m
      - {op: update, db: shop, collection: carts, key: {_id: 1}, changes: {updated: {items: 2}}}
      - wait: 2h
    expect:
      abandoned-carts/rest:
        - {body: {email: ada@example.com, items: 2}}
  - name: a cart that is paid in time is not
    events:
      - {op: insert, db: shop, collection: carts, document: {_id: 1, status: open}}
      - wait: 29m
      - {op: update, db: shop, collection: carts, key: {_id: 1}, changes: {updated: {status: paid}}}
      - wait: 2h
