# The outbox pattern, with the defaults of Debezium's outbox router. The application inserts a row in the transaction
# that changes its data. It may delete the row at once, even in the same transaction.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: outbox
    match:
      namespace: shop.outbox
      ops: [insert, read]
    sinks:
      - kafka:
          brokers: "${KAFKA:-localhost:9092}"
          topic: "outbox.event.{document.aggregatetype}"
          key: "{document.aggregateid}"
          headers: {id: "{key._id}"}
          value: "{document.payload}"

tests:
  - name: a row is published to its aggregate's topic
    event:
      op: insert
      db: shop
      collection: outbox
      document: {_id: 1, aggregatetype: Order, aggregateid: 42, payload: {status: paid}}
    expect:
      outbox/kafka:
        - {topic: outbox.event.Order, key: "42", headers: {id: "1"}, body: {status: paid}}
  - name: a row with no payload is a dead letter
    event: {op: insert, db: shop, collection: outbox, document: {_id: 2, aggregatetype: Order, aggregateid: 42}}
    expect:
      outbox/kafka: {dead_letter: payload}
  - name: its delete is not published
    event: {op: delete, db: shop, collection: outbox, key: {_id: 1}}
