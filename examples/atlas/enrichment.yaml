# Looks up each new customer's address with Google's Geocoding API, and writes the position back.
sources:
  main:
    uri: "${MONGO_URI:-mongodb://localhost:27017}"

routes:
  - name: geocode
    match:
      namespace: shop.customers
      ops: [insert]
      query: {address: {$type: string}}
    steps:
      - http:
          url: "${GEOCODER_URL:-https://maps.googleapis.com}/maps/api/geocode/json?address={document.address}&key=${GOOGLE_KEY}"
          method: GET
          as: geocoded
          # The API answers 200 to a request that it refuses.
          success: |
            ({body}) => ["OK", "ZERO_RESULTS"].includes(body.status) || (body.status === "INVALID_REQUEST" ? false : "retry")
          cache: 1d
          rate_limit: 50/s
    sinks:
      - mongo:
          uri: "${MONGO_URI:-mongodb://localhost:27017}"
          collection: shop.customers
          mode: update
          script: |
            ({key, document}) => {
              const found = document.geocoded.results[0]?.geometry.location;
              if (!found) return null;
              const location = {type: "Point", coordinates: [found.lng, found.lat]};
              return {filter: {_id: key._id}, update: {$set: {location}}};
            }

tests:
  - name: an address that is not found writes nothing
    event: {op: insert, db: shop, collection: customers, document: {_id: 1, address: No Such Street}}
    answers:
      geocoded:
        url: "https://maps.googleapis.com/maps/api/geocode/json?address=No%20Such%20Street&key=${GOOGLE_KEY}"
        body: {status: ZERO_RESULTS, results: []}
