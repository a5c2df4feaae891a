auth_enabled: false
server: {http_listen_port: 3100}
analytics: {reporting_enabled: false}

common:
  instance_addr: 127.0.0.1
  path_prefix: /loki
  replication_factor: 1
  ring: {kvstore: {store: inmemory}}
  storage:
    filesystem: {chunks_directory: /loki/chunks, rules_directory: /loki/rules}

# Attributes are kept as structured metadata, which needs tsdb and v13.
schema_config:
  configs:
    - {from: "2025-01-01", store: tsdb, object_store: filesystem, schema: v13, index: {prefix: index_, period: 24h}}

compactor: {retention_enabled: true, delete_request_store: filesystem}
limits_config:
  retention_period: 336h # 14 days, as in Tempo
  # `sandtrail export` sends old trails, and sends again what was held back.
  reject_old_samples: false
  shard_streams: {time_sharding_enabled: true}
  max_query_series: 10000 # the tables by sandbox need a series for each
