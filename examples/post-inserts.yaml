# Formats the inserts of one collection and POSTs them.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: new-users
    match:
      namespace: shop.users
      ops: [insert]
    steps:
      - transform:
          script: |
            ({document: user}) => ({id: user._id, text: `${user.name} signed up`})
    sinks:
      - rest:
          url: "${WEBHOOK_URL:-http://localhost:9000}/signups"

tests:
  - name: a new user is announced
    event: {op: insert, db: shop, collection: users, document: {_id: 1, name: Ada}}
    expect:
      new-users/rest:
        - {method: POST, body: {id: 1, text: Ada signed up}}
  - name: an update is not
    event: {op: update, db: shop, collection: users, document: {_id: 1, name: Grace}}
