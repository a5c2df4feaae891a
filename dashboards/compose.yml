# A back end for one machine: GRAFANA_PASSWORD=... docker compose up -d
# Send to OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318, and log in as admin at http://127.0.0.1:3000.
name: sandtrail

services:
  collector:
    image: otel/opentelemetry-collector:0.140.1
    command: [--config=/etc/collector.yml]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["./config/collector.yml:/etc/collector.yml:ro"]
    restart: unless-stopped

  loki:
    image: grafana/loki:3.7.8
    command: [-config.file=/etc/loki.yml]
    volumes: ["./config/loki.yml:/etc/loki.yml:ro", "loki:/loki"]
    restart: unless-stopped

  tempo:
    image: grafana/tempo:2.9.5
    command: [-config.file=/etc/tempo.yml]
    volumes: ["./config/tempo.yml:/etc/tempo.yml:ro", "tempo:/var/tempo"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.13.4
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      # Starts each new counter at 0, so that the first call of a tool is counted.
      - --enable-feature=created-timestamp-zero-ingestion
    volumes:
      - ./config/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.8
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Trails hold commands and paths, and an agent on this machine may reach this port.
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./config/datasources.yml:/etc/grafana/provisioning/datasources/sandtrail.yml:ro
      - ./config/dashboards.yml:/etc/grafana/provisioning/dashboards/sandtrail.yml:ro
      - ./grafana:/etc/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes: {loki: {}, tempo: {}, prometheus: {}, grafana: {}}
