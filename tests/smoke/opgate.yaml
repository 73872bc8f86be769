# The script uses what differs between systems: a worker process, a search through its parent, and a stuck built-in.
sources:
  main:
    uri: "${MONGO_URI}"

routes:
  - name: orders
    match: {namespace: shop.orders, ops: [insert]}
    steps:
      - transform:
          timeout: 500ms
          script: |
            ({document: order}) => {
              if (order.stuck) {
                const sparse = [];
                sparse[4e9] = 1;
                sparse.sort();
              }
              return {id: order._id, note: order.note, buyer: findId("ada", {collection: "buyers"}).name};
            }
    sinks:
      - rest: {url: "${WEBHOOK_URL}"}
