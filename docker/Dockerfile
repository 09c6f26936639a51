# From the repository's root: docker build -f docker/Dockerfile -t tailrace .

# This image has the compilers and headers that librdkafka needs.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release -p tailrace && install --strip target/release/tailrace /tailrace

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 zlib1g \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 tailrace \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/tailrace --shell /usr/sbin/nologin tailrace \
    && install -d -o 10001 -g 10001 /var/lib/tailrace
COPY --from=build /tailrace /usr/local/bin/tailrace
COPY LICENSE /usr/share/doc/tailrace/
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/tailrace
EXPOSE 7400
# With no shell in between, SIGTERM reaches the node and it hands its tasks over.
ENTRYPOINT ["tailrace"]
CMD ["--help"]
