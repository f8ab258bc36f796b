# docs/deployment.md explains scaling, keys, GPUs and monitoring.
name: foretype

x-environment: &environment
  FORETYPE_CONFIG: /etc/foretype.toml  # a variable overrides this file, unless the variable is empty
  FORETYPE_REDIS_URL: redis://redis:6379
  FORETYPE_REDIS_PASSWORD_FILE: /run/redis/password
  FORETYPE_PARTITIONS: ${FORETYPE_PARTITIONS:-}
  FORETYPE_MODEL: ${FORETYPE_MODEL:-}
  FORETYPE_ADAPTER: ${FORETYPE_ADAPTER:-}
  FORETYPE_METRICS_HOST: 0.0.0.0
  FORETYPE_METRICS_PORT: "9100"
  FORETYPE_OTLP_ENDPOINT: ${FORETYPE_OTLP_ENDPOINT:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-config: &config
  type: bind
  source: ${FORETYPE_CONFIG_FILE:-./deploy/compose/foretype.toml}
  target: /etc/foretype.toml
  read_only: true
  bind: {create_host_path: false}  # or a mistyped name would become an empty folder

x-health: &health
  # In bash, as starting Python for each check takes a noticeable share of a small machine. A gateway has its own port.
  test:
    - CMD
    - bash
    - -c
    - >-
      exec 3<>/dev/tcp/127.0.0.1/$${FORETYPE_HTTP_PORT:-9100} && printf 'GET /health HTTP/1.0\r\n\r\n' >&3
      && read -t 5 -r _ status _ <&3 && [ "$$status" = 200 ]
  interval: 10s
  start_period: 15m  # the first start downloads the model

x-service: &service
  build: {context: ., target: slim, args: {IMAGE_PREFIX: "${FORETYPE_IMAGE_PREFIX:-}"}}
  environment: *environment
  healthcheck: *health
  depends_on: {redis: {condition: service_healthy}}
  restart: unless-stopped
  stop_grace_period: 35s  # longer than --drain-s
  cap_drop: [ALL]

x-worker: &worker
  <<: *service
  build: {context: ., target: worker, args: {IMAGE_PREFIX: "${FORETYPE_IMAGE_PREFIX:-}", EXTRA: cpu}}
  environment:
    <<: *environment
    FORETYPE_DRAFT_MODEL: ${FORETYPE_DRAFT_MODEL:-}
    FORETYPE_PHRASES: ${FORETYPE_PHRASES:-}  # such as shop=/etc/foretype/lists/shop.txt
    FORETYPE_HANDOFF_HOST: auto
    FORETYPE_RUN_DIR: /run/foretype
  # In the run folder, workers find the cluster's secret and each other's memory, and share out the cores.
  volumes: [*config, models:/cache, run:/run/foretype, redis-password:/run/redis:ro]

services:
  redis:
    image: ${FORETYPE_IMAGE_PREFIX:-}library/redis:7.4-alpine
    entrypoint: [start-redis]  # a `command` adds flags for redis-server
    user: redis
    volumes: [./deploy/compose/redis:/usr/local/sbin:ro, redis-password:/data]
    healthcheck: {test: [CMD, redis-cli, -e, ping], interval: 3s}
    restart: unless-stopped
    cap_drop: [ALL]

  gateway:
    <<: *service
    command: [gateway]
    depends_on:
      redis: {condition: service_healthy}
      # So that the gateway stops first, as its queued requests still need these.
      scheduler: {condition: service_started}
      prefill-worker: {condition: service_started}
      decode-worker: {condition: service_started}
    environment:
      <<: *environment
      FORETYPE_HOST: 0.0.0.0
      FORETYPE_GRPC_PORT: "50051"
      FORETYPE_HTTP_PORT: "8000"
      FORETYPE_PROCESSES: ${FORETYPE_PROCESSES:-}  # one for each core that the gateway may use
      FORETYPE_API_KEYS: ${FORETYPE_API_KEYS:-}  # such as /etc/foretype/keys.toml
      FORETYPE_BLOCKED: ${FORETYPE_BLOCKED:-}  # such as /etc/foretype/blocked.txt
      FORETYPE_ALLOW_ANONYMOUS: "true"  # the proxy's ports are on loopback; give keys before you change that
    volumes:
      - *config
      - models:/cache
      - redis-password:/run/redis:ro
      - ${FORETYPE_CONFIG:-./deploy/compose}:/etc/foretype:ro

  scheduler:
    <<: *service
    command: [scheduler]
    volumes: [*config, redis-password:/run/redis:ro]

  prefill-worker:
    <<: *worker
    command: [prefill-worker]

  decode-worker:
    <<: *worker
    command: [decode-worker]
    volumes:
      - *config
      - models:/cache
      - run:/run/foretype
      - redis-password:/run/redis:ro
      - ${FORETYPE_LISTS:-./deploy/compose}:/etc/foretype/lists:ro

  proxy:
    image: ${FORETYPE_IMAGE_PREFIX:-}library/haproxy:3.0-alpine
    volumes: [./deploy/compose/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    ports: ["127.0.0.1:${FORETYPE_HTTP_PORT:-8000}:8000", "127.0.0.1:${FORETYPE_GRPC_PORT:-50051}:50051"]
    healthcheck: {test: [CMD, wget, -qO-, "http://127.0.0.1:8000/health"], interval: 10s, start_period: 15m}
    restart: unless-stopped
    stop_grace_period: 35s
    cap_drop: [ALL]

  prometheus:
    profiles: [monitoring]
    image: ${FORETYPE_IMAGE_PREFIX:-}prom/prometheus:v3.5.0
    volumes: [./deploy/monitoring:/etc/prometheus:ro, prometheus:/prometheus]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: ${FORETYPE_IMAGE_PREFIX:-}grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # It needs nothing from the internet, and should report nothing to it.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./deploy/monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/foretype.yml:ro
      - ./deploy/monitoring/grafana/provider.yml:/etc/grafana/provisioning/dashboards/foretype.yml:ro
      - ./deploy/monitoring/grafana/dashboard.json:/etc/grafana/dashboards/foretype.json:ro
      - ./deploy/monitoring/grafana/usage.json:/etc/grafana/dashboards/foretype-usage.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
  run:
  redis-password:
  prometheus:
