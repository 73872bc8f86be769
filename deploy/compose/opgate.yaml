# The config of docker-compose.yml. After an edit: docker compose exec control opgate apply -c /etc/opgate/opgate.yaml
sources:
  shop:
    uri: "${MONGO_URI}"

routes:
  - name: webhook
    match: {namespace: shop.orders}
    steps:
      - map: {script: "order => ({...order, large: order.total > 100})"}
    sinks:
      - rest: {url: "${WEBHOOK_URL}/{collection}", batch: {max_events: 100}}

  - name: search
    match: {namespace: shop.orders}
    backfill: true
    sinks:
      - elastic: {url: "${SEARCH_URL}", index: orders}

  - name: activity
    match: {namespace: shop.orders}
    sinks:
      - stats: {dimensions: {status: status}}
