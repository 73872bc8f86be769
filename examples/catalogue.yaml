# A shop's search index: one document for each variant, with its category, its rating and a vector, and without its cost.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: catalogue
    match:
      namespace: shop.products
    backfill: true
    steps:
      - join: {from: categories, local_field: categoryId, as: category, fields: [name]}
      - join: {from: reviews, foreign_field: productId, as: rating, group: {count: {$sum: 1}, stars: {$avg: $stars}}}
      - unwind: {path: variants, as: variant, id: "{document.variant.sku}"}
      - fields: {exclude: [cost, variant.cost]}
      - embed:
          url: "${EMBED_URL:-http://localhost:8081/v1/embeddings}"
          model: all-minilm
          text: "{document.name} {document.description}"
          as: vector
    sinks:
      - elastic:
          url: "${SEARCH_URL:-http://localhost:9200}"
          index: shop-catalogue
          # For a nearest-neighbour search, give `vector` a type. With OpenSearch's k-NN plugin:
          #   create:
          #     settings: {index.knn: true}
          #     mappings: {properties: {vector: {type: knn_vector, dimension: 384}}}
          # With Elasticsearch, the type is `dense_vector`, with `dims: 384`.
