# Posts a message to Slack for each large order.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: large-orders
    match:
      namespace: shop.orders
      ops: [insert]
      query: {total: {$gte: 1000}}
    sinks:
      - rest:
          url: "${SLACK_URL:-https://slack.com}/api/chat.postMessage"
          headers:
            Authorization: "Bearer ${SLACK_TOKEN}"
            Content-Type: application/json; charset=utf-8
          body:
            channel: "${SLACK_CHANNEL:-#sales}"
            text: A large order has come in
            # As `plain_text`, a customer's name cannot mention anyone or become a link.
            blocks:
              - type: section
                text: {type: plain_text, text: "{document.customer} ordered for {document.total}"}
          # Slack answers 200 to a request that it refuses. Only some refusals are the message's fault.
          success: |
            ({body}) => body.ok === true || (["invalid_blocks", "msg_too_long"].includes(body.error) ? false : "retry")
          keep_response: true
          rate_limit: 1/s

tests:
  - name: a large order is announced
    event: {op: insert, db: shop, collection: orders, document: {_id: 1, customer: Ada, total: 1200}}
    expect:
      large-orders/rest:
        - headers: {Authorization: "Bearer ${SLACK_TOKEN}"}
          body:
            channel: "#sales"
            text: A large order has come in
            blocks: [{type: section, text: {type: plain_text, text: Ada ordered for 1200}}]
  - name: a small one is not
    event: {op: insert, db: shop, collection: orders, document: {_id: 2, customer: Ada, total: 12}}
