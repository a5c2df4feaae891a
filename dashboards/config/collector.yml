receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

# No queue and no retries: a failure goes back to sandtrail, which sends again from the trail.
exporters:
  otlphttp/loki:
    endpoint: http://loki:3100/otlp
    sending_queue: {enabled: false}
    retry_on_failure: {enabled: false}
  otlphttp/tempo:
    endpoint: http://tempo:4318
    sending_queue: {enabled: false}
    retry_on_failure: {enabled: false}
  otlphttp/prometheus:
    endpoint: http://prometheus:9090/api/v1/otlp
    sending_queue: {enabled: false}
    retry_on_failure: {enabled: false}

service:
  pipelines:
    logs: {receivers: [otlp], exporters: [otlphttp/loki]}
    traces: {receivers: [otlp], exporters: [otlphttp/tempo]}
    metrics: {receivers: [otlp], exporters: [otlphttp/prometheus]}
