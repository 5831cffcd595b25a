# One Kafka broker and the server roles on one machine; see docs/deployment.md.
name: fleethealth

x-settings: &settings ./fleethealth.toml:/etc/fleethealth/fleethealth.toml:ro

x-container: &container
  image: fleethealth:0.2.0
  pull_policy: never # build it first: anyone could publish an image of that name
  environment:
    FLEETHEALTH_CONFIG: /etc/fleethealth/fleethealth.toml
  volumes: [*settings]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-role: &role
  <<: *container
  restart: unless-stopped
  stop_grace_period: 30s # a role ends by itself within 20 s
  depends_on:
    setup: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import httpx2; httpx2.get('http://127.0.0.1:9470/readyz', trust_env=False).raise_for_status()"]
    interval: 10s
    timeout: 5s
    start_period: 2m

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    stop_grace_period: 1m
    volumes: ["kafka:/var/lib/kafka/data"]
    # Its port is not published: whoever can write to Kafka can give commands with no token.
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_RETENTION_MINUTES: 525600
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]
      interval: 20s
      timeout: 20s
      start_period: 2m

  # Issuing a token makes the key file if there is none. This token is thrown away.
  keys:
    <<: *container
    command: [token, issue, unused]
    volumes: [*settings, "keys:/var/lib/fleethealth"]
    network_mode: none
    attach: false
    logging: {driver: none}

  setup:
    <<: *container
    command: [setup]
    depends_on:
      kafka: {condition: service_healthy}
      keys: {condition: service_completed_successfully}

  gateway:
    <<: *role
    command: [gateway]
    volumes: [*settings, "keys:/var/lib/fleethealth:ro"]
    ports: ["127.0.0.1:8471:8470"]

  api:
    <<: *role
    command: [api]
    volumes: [*settings, "keys:/var/lib/fleethealth:ro"]
    ports: ["127.0.0.1:8470:8470"]

  scanner:
    <<: *role
    command: [scanner]

  triage:
    <<: *role
    command: [triage]

  controller:
    <<: *role
    command: [controller]

  metrics:
    <<: *role
    command: [metrics]
    profiles: [metrics]

volumes:
  kafka:
  keys:
