# Sends a text message through Twilio when an order is shipped.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: shipped
    match:
      namespace: shop.shipments
      ops: [insert]
    sinks:
      - rest:
          # A user and password in the URL are sent as basic authentication.
          url: "https://${TWILIO_SID}:${TWILIO_TOKEN}@${TWILIO_HOST:-api.twilio.com}/2010-04-01/Accounts/${TWILIO_SID}/Messages.json"
          format: form
          body:
            To: "{document.phone}"
            From: "${TWILIO_FROM}"
            Body: "Hello {document.name}, order {document.order} is on its way."
          keep_response: true

tests:
  - name: the customer is told
    event: {op: insert, db: shop, collection: shipments, document: {_id: 1, order: 7, name: Ada, phone: "+4712345678"}}
    expect:
      shipped/rest:
        - headers: {Content-Type: application/x-www-form-urlencoded}
          body: To=%2B4712345678&From=%24%7BTWILIO_FROM%7D&Body=Hello+Ada%2C+order+7+is+on+its+way.
  - name: a shipment with no number is a dead letter
    event: {op: insert, db: shop, collection: shipments, document: {_id: 2, order: 8, name: Ada}}
    expect:
      shipped/rest:
        - dead_letter: "{document.phone}"
