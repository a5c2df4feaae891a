# Prometheus alert rules. Each expression ends in its threshold.
groups:
  - name: sandtrail
    rules:
      - alert: SandtrailHighFinding
        expr: sum by (host_name, sandtrail_rule) (increase(sandtrail_findings_total{sandtrail_severity="high"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            High finding {{ $labels.sandtrail_rule }} on {{ $labels.host_name }}.
            Find its sandbox on the Findings dashboard, then run `sandtrail findings SANDBOX` on that host.

      - alert: SandtrailEventsLost
        expr: sum by (host_name, sandtrail_reason) (increase(sandtrail_lost_events_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Trails on {{ $labels.host_name }} lost events ({{ $labels.sandtrail_reason }}).
            Run `sandtrail status` there, and look the reason up under Gaps in docs/events.md.

      - alert: SandtrailExporterDown
        expr: min by (host_name, sandtrail_exporter) (sandtrail_exporter_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Exporter {{ $labels.sandtrail_exporter }} on {{ $labels.host_name }} cannot deliver.
            Check its receiver, address and secret. Events wait in the trail until retention removes them.

      - alert: SandtrailExporterLagging
        expr: max by (host_name, sandtrail_exporter) (sandtrail_exporter_lag) > 10000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Exporter {{ $labels.sandtrail_exporter }} on {{ $labels.host_name }} is {{ $value | humanize }} events behind.
            Raise the receiver's rate limit, or send less with the `types` or `severity` option.

      - alert: SandtrailExporterRejected
        expr: sum by (host_name, sandtrail_exporter) (increase(sandtrail_exporter_rejected_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The receiver of {{ $labels.sandtrail_exporter }} on {{ $labels.host_name }} refused events.
            Read its log for the reason, fix that, then send them again with `sandtrail export`.

      # The floor of 100 events keeps a handful on a quiet host from raising this.
      - alert: SandtrailLowShareExplained
        expr: >-
          1 - sum by (host_name) (increase(sandtrail_causes_total{sandtrail_cause="unexplained"}[30m]))
          / clamp_min(sum by (host_name) (increase(sandtrail_causes_total[30m])), 100) < 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Only {{ $value | humanizePercentage }} of kernel events on {{ $labels.host_name }} have a known cause.
            Check that the agents' calls reach sandtrail by a hook, a tap or a log. If they do, see what ran outside them.
