# Posts each booking an hour before it starts, including those that exist already.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: reminders
    match: {namespace: shop.bookings, query: {status: confirmed}}
    backfill: true
    steps:
      - timer: {at: startsAt, offset: -1h}
      - transform: {script: "e => ({guest: e.document.guest, due: e.details.due})"}
    sinks:
      - rest: {url: "${WEBHOOK_URL:-http://localhost:9000}/remind"}

tests:
  - name: a booking that is moved gets one reminder, at its new time
    events:
      - op: insert
        db: shop
        collection: bookings
        time: 2026-03-01T08:00:00Z
        document: {_id: 1, status: confirmed, guest: Ada, startsAt: {$date: "2026-03-01T12:00:00Z"}}
      - {op: update, db: shop, collection: bookings, key: {_id: 1}, changes: {updated: {startsAt: {$date: "2026-03-01T15:00:00Z"}}}}
      - wait: 6h
      - {op: update, db: shop, collection: bookings, key: {_id: 1}, changes: {updated: {guest: Ada Lovelace}}}
      - wait: 1d
    expect:
      reminders/rest:
        - {body: {guest: Ada, due: "2026-03-01T14:00:00.000Z"}}
