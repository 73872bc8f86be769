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
