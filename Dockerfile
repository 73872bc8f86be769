# One image with every Opgate binary, and the nats-server that `opgate run` starts.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG NATS_IMAGE=nats:2.10-alpine
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --workspace --bins --exclude opgate-tests --exclude xtask \
    && mkdir /binaries \
    && cd target/release \
    && mv opgate opgate-control opgate-tailer opgate-router opgate-processor \
        opgate-publisher-rest opgate-publisher-stream opgate-publisher-mongo \
        opgate-publisher-elastic opgate-publisher-stats /binaries \
    && rm -r /source/target

# With `--target airbyte`: the Airbyte source, as a custom connector. Airbyte runs connectors as user 1000.
FROM ${BASE_IMAGE} AS airbyte
RUN echo 'airbyte:x:1000:1000::/airbyte:/bin/sh' >> /etc/passwd && echo 'airbyte:x:1000:' >> /etc/group \
    && mkdir /airbyte && chown 1000:1000 /airbyte
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /binaries/opgate /usr/local/bin/
USER 1000:1000
WORKDIR /airbyte
# Airbyte replaces the entry point with a shell script that runs this variable.
ENV AIRBYTE_ENTRYPOINT="/usr/local/bin/opgate airbyte"
ENTRYPOINT ["/usr/local/bin/opgate", "airbyte"]

FROM ${NATS_IMAGE} AS nats

FROM ${BASE_IMAGE}
RUN mkdir -p /var/lib/opgate && chown 65532:65532 /var/lib/opgate
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=nats /usr/local/bin/nats-server /usr/local/bin/
COPY --from=build /binaries /usr/local/bin
USER 65532:65532
WORKDIR /var/lib/opgate
ENV OPGATE_LISTEN=0.0.0.0:7400
EXPOSE 7400
# The base image has no HTTP client, and bash can open a socket.
HEALTHCHECK --interval=5s --timeout=4s --start-period=60s CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/${OPGATE_LISTEN##*:} && printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3 && read -r _ status _ <&3 && [ $status = 200 ]"]
CMD ["opgate", "run", "-c", "/etc/opgate/opgate.yaml"]
