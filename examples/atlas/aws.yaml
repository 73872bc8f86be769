# Sends each new order to an Amazon SQS FIFO queue. The keys come from the AWS SDK's usual places: a role, a profile,
# or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: new-orders
    match:
      namespace: shop.orders
      ops: [insert]
    steps:
      - transform: {script: "e => JSON.stringify(e.document)"}
    sinks:
      - rest:
          url: "${SQS_URL:-https://sqs.eu-north-1.amazonaws.com}/"
          auth:
            aws: {region: eu-north-1, service: sqs}
          headers:
            Content-Type: application/x-amz-json-1.0
            X-Amz-Target: AmazonSQS.SendMessage
          body:
            QueueUrl: "${QUEUE_URL}"
            MessageBody: "{payload}"
            MessageGroupId: "{key._id}"
            # SQS drops a repeat that comes within five minutes.
            MessageDeduplicationId: "{id}"
          # SQS answers 400 if the queue does not exist, which is not the order's fault.
          retry: {statuses: [400]}
          keep_response: true

tests:
  - name: an order is queued
    event: {op: insert, db: shop, collection: orders, id: 2a, document: {_id: 7, total: 12}}
    expect:
      new-orders/rest:
        - headers: {X-Amz-Target: AmazonSQS.SendMessage}
          body:
            QueueUrl: "${QUEUE_URL}"
            MessageBody: '{"_id":7,"total":12}'
            MessageGroupId: "7"
            MessageDeduplicationId: "0000000000000000000000000000002a"
