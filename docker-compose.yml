# Every stage in a container of its own, with the servers around them. See docs/install.md.
#
#   docker compose up --detach --wait
#   docker compose up --detach --scale processor=3
#
# The servers have no passwords, so every port is bound to loopback.

x-opgate: &opgate
  image: ${OPGATE_IMAGE:-opgate:local}
  pull_policy: never
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: &environment
    OPGATE_NATS: nats://nats:4222
    MONGO_URI: ${MONGO_URI:-mongodb://mongo:27017/?replicaSet=rs0}
    SEARCH_URL: ${SEARCH_URL:-http://search:9200}
    WEBHOOK_URL: ${WEBHOOK_URL:-http://receiver:9000}
    KAFKA: ${KAFKA:-}
    EVENTS_NATS: ${EVENTS_NATS:-}
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    OTEL_EXPORTER_OTLP_PROTOCOL: http/protobuf

x-stage: &stage
  <<: *opgate
  # Only because control builds the image: the services can start in any order.
  depends_on: [control]

services:
  tailer: {<<: *stage, command: opgate-tailer}
  router: {<<: *stage, command: opgate-router}
  processor: {<<: *stage, command: opgate-processor}
  publisher-rest: {<<: *stage, command: opgate-publisher-rest}
  publisher-stream: {<<: *stage, command: opgate-publisher-stream}
  # `opgate verify` keeps its working sets in temporary files.
  publisher-mongo: {<<: *stage, command: opgate-publisher-mongo, tmpfs: [/tmp]}
  publisher-elastic: {<<: *stage, command: opgate-publisher-elastic, tmpfs: [/tmp]}
  publisher-stats: {<<: *stage, command: opgate-publisher-stats}

  control:
    <<: *opgate
    build:
      context: .
      args: [RUST_IMAGE, NATS_IMAGE, BASE_IMAGE]
    command: opgate-control -c /etc/opgate/opgate.yaml
    environment:
      <<: *environment
      OPGATE_TOKEN: ${OPGATE_TOKEN:-local}
    volumes: ["./deploy/compose:/etc/opgate:ro"]
    ports: ["127.0.0.1:${CONTROL_PORT:-7400}:7400"]
    depends_on:
      mongo: {condition: service_healthy}
      nats: {condition: service_healthy}
      search: {condition: service_healthy}
      receiver: {condition: service_healthy}

  mongo:
    image: ${MONGO_IMAGE:-mongo:8.0}
    command: mongod --replSet rs0 --bind_ip_all --quiet
    restart: unless-stopped
    volumes: ["mongo:/data/db"]
    ports: ["127.0.0.1:${MONGO_PORT:-27017}:27017"]
    healthcheck:
      # Change streams need a replica set, so the first check starts one.
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - |
          const state = db.hello();
          if (!state.setName) rs.initiate({_id: "rs0", members: [{_id: 0, host: "mongo:27017"}]});
          quit(state.isWritablePrimary ? 0 : 1);
      <<: &patient {interval: 5s, timeout: 10s, start_period: 300s}

  nats:
    image: ${NATS_IMAGE:-nats:2.10-alpine}
    command: nats-server --jetstream --store_dir /data --http_port 8222
    restart: unless-stopped
    volumes: ["nats:/data"]
    healthcheck: {<<: *patient, test: [CMD, wget, -qO-, "http://127.0.0.1:8222/healthz"]}

  search:
    image: ${SEARCH_IMAGE:-opensearchproject/opensearch:3.5.0}
    restart: unless-stopped
    environment:
      discovery.type: single-node
      cluster.routing.allocation.disk.threshold_enabled: "false"
      DISABLE_INSTALL_DEMO_CONFIG: "true"
      DISABLE_SECURITY_PLUGIN: "true"
      OPENSEARCH_JAVA_OPTS: ${SEARCH_JAVA_OPTS:--Xms768m -Xmx768m}
    volumes: ["search:/usr/share/opensearch/data"]
    ports: ["127.0.0.1:${SEARCH_PORT:-9200}:9200"]
    healthcheck: {<<: *patient, test: [CMD, curl, -fs, "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow"]}

  jaeger:
    image: ${JAEGER_IMAGE:-jaegertracing/jaeger:2.5.0}
    restart: unless-stopped
    ports: ["127.0.0.1:${JAEGER_PORT:-16686}:16686"]
    healthcheck: {<<: *patient, test: [CMD, wget, -qO-, "http://127.0.0.1:16686/"]}

  receiver:
    image: ${PYTHON_IMAGE:-python:3.13-alpine}
    command: python3 /receiver.py
    user: "65532"
    stop_signal: SIGINT
    restart: unless-stopped
    volumes: ["./deploy/compose/receiver.py:/receiver.py:ro"]
    healthcheck: {<<: *patient, test: [CMD, wget, -qO-, "http://127.0.0.1:9000/"]}

volumes:
  mongo:
  nats:
  search:
