# A cluster to try on one machine: docker compose -f docker/compose.yaml up --build --detach
# It has fixed passwords and no TLS, so its ports are published on loopback only. See docs/deploying.md.
name: tailrace

x-tailrace: &tailrace
  build:
    context: ..
    dockerfile: docker/Dockerfile
  read_only: true
  cap_drop: [ALL]

x-node: &node
  <<: *tailrace
  entrypoint:
    - tailrace
    - node
    - --data-dir=/var/lib/tailrace
    - --listen=0.0.0.0:7400
    - --join=node-a:7400,node-b:7400,node-c:7400
    - --bootstrap
    - --insecure
  environment:
    MYSQL_PASSWORD: demo-password
  healthcheck:
    test: [CMD, tailrace, nodes]
    interval: 5s
    timeout: 15s
    start_period: 1m
  mem_limit: 512m
  restart: unless-stopped
  stop_grace_period: 1m

x-mysql: &mysql
  image: mysql:8.4
  environment:
    MYSQL_ROOT_PASSWORD: demo-root-password
  healthcheck:
    # Over TCP, which stays closed while init.sql runs.
    test: [CMD, mysqladmin, ping, --host=127.0.0.1, --silent]
    interval: 5s
    start_period: 3m
  restart: unless-stopped

services:
  node-a:
    <<: *node
    command: [--advertise=node-a:7400, --zone=a]
    ports: ["127.0.0.1:7400:7400"]
    volumes: [node-a:/var/lib/tailrace]
  node-b:
    <<: *node
    command: [--advertise=node-b:7400, --zone=b]
    ports: ["127.0.0.1:7401:7400"]
    volumes: [node-b:/var/lib/tailrace]
  node-c:
    <<: *node
    command: [--advertise=node-c:7400, --zone=c]
    ports: ["127.0.0.1:7402:7400"]
    volumes: [node-c:/var/lib/tailrace]

  # Applies the pipeline and exits. For other commands: docker compose run --rm --no-deps admin status
  admin:
    <<: *tailrace
    command: [apply, /etc/tailrace/shop.toml]
    environment:
      TAILRACE_CLUSTER: node-a:7400,node-b:7400,node-c:7400
    volumes: [./shop.toml:/etc/tailrace/shop.toml:ro]
    depends_on:
      node-a: {condition: service_healthy}
      node-b: {condition: service_healthy}
      node-c: {condition: service_healthy}
      mysql-1: {condition: service_healthy}
      mysql-2: {condition: service_healthy}
      mysql-3: {condition: service_healthy}
      kafka: {condition: service_healthy}

  # The shards share their topics, so each takes its own third of the keys.
  mysql-1:
    <<: *mysql
    command:
      - --server-id=1
      - --auto-increment-offset=1
      - --auto-increment-increment=3
      - --gtid-mode=ON
      - --enforce-gtid-consistency=ON
      - --binlog-row-metadata=FULL
    volumes: [mysql-1:/var/lib/mysql, ./mysql/init.sql:/docker-entrypoint-initdb.d/init.sql:ro]
  mysql-2:
    <<: *mysql
    command:
      - --server-id=2
      - --auto-increment-offset=2
      - --auto-increment-increment=3
      - --gtid-mode=ON
      - --enforce-gtid-consistency=ON
      - --binlog-row-metadata=FULL
    volumes: [mysql-2:/var/lib/mysql, ./mysql/init.sql:/docker-entrypoint-initdb.d/init.sql:ro]
  mysql-3:
    <<: *mysql
    command:
      - --server-id=3
      - --auto-increment-offset=3
      - --auto-increment-increment=3
      - --gtid-mode=ON
      - --enforce-gtid-consistency=ON
      - --binlog-row-metadata=FULL
    volumes: [mysql-3:/var/lib/mysql, ./mysql/init.sql:/docker-entrypoint-initdb.d/init.sql:ro]

  kafka:
    image: apache/kafka:4.3.1
    environment:
      CLUSTER_ID: dGFpbHJhY2UtY29tcG9zZQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # By default, transactions and consumer groups need three brokers.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9092"]
      interval: 5s
      start_period: 2m
    restart: unless-stopped
    volumes: [kafka:/var/lib/kafka/data]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tailrace.json
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/tailrace.yaml:ro
      - ./grafana/providers.yaml:/etc/grafana/provisioning/dashboards/tailrace.yaml:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  node-a:
  node-b:
  node-c:
  mysql-1:
  mysql-2:
  mysql-3:
  kafka:
  prometheus:
