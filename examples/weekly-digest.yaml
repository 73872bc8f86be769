# Posts one summary of the unshipped orders, every Monday at nine in Berlin.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: weekly-digest
    schedule: {cron: "0 9 * * MON", timezone: Europe/Berlin}
    steps:
      - transform:
          script: |
            event => ({
              week: event.details.due,
              unshipped: pipe(
                [
                  {$match: {status: {$ne: "shipped"}}},
                  {$group: {_id: "$status", orders: {$sum: 1}}},
                  {$sort: {_id: 1}},
                ],
                {database: "shop", collection: "orders"},
              ),
            })
    sinks:
      - rest:
          url: "${WEBHOOK_URL:-http://localhost:9000}/digest"

tests:
  - name: it keeps to nine o'clock when the clocks change
    events:
      - {op: insert, db: shop, collection: orders, document: {_id: 1}, time: "2026-03-20T12:00:00Z"}
      - wait: 14d
    expect:
      weekly-digest/rest:
        - {body: {week: "2026-03-23T08:00:00.000Z", unshipped: []}}
        - {body: {week: "2026-03-30T07:00:00.000Z", unshipped: []}}
