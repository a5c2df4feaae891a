# Prometheus alert rules. Each expression ends in its threshold.
# A count is a counter's highest value less the one before the window. increase() would miss a short run, or overcount it.
groups:
  - name: sandtrail
    rules:
      - alert: SandtrailHighFinding
        expr: sum by (host_name, sandtrail_rule) (max_over_time(sandtrail_findings_total{sandtrail_severity="high"}[10m]) - max_over_time(sandtrail_findings_total{sandtrail_severity="high"}[1h] offset 10m) or max_over_time(sandtrail_findings_total{sandtrail_severity="high"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            High finding {{ $labels.sandtrail_rule }} on {{ $labels.host_name }}.
            Find its sandbox on the Findings dashboard, then run `sandtrail findings SANDBOX` on that host.

      - alert: SandtrailEventsLost
        expr: sum by (host_name, sandtrail_reason) (max_over_time(sandtrail_lost_events_total[10m]) - max_over_time(sandtrail_lost_events_total[1h] offset 10m) or max_over_time(sandtrail_lost_events_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Trails on {{ $labels.host_name }} lost events ({{ $labels.sandtrail_reason }}).
            Run `sandtrail status` there, and look the reason up under Gaps in docs/events.md.

      # Remove the next two rules if you use only `sandtrail run`, which sends nothing between runs.
      - alert: SandtrailAbsent
        expr: absent(sandtrail_sandboxes) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No host is sending metrics. Check the collector, and run `sandtrail status` on a host.

      - alert: SandtrailHostSilent
        expr: >-
          (count by (host_name) (max_over_time(sandtrail_sandboxes[1d])) unless count by (host_name) (sandtrail_sandboxes)) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.host_name }} has stopped sending metrics, so its agents may be unrecorded.
            Run `sandtrail status` there.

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
        expr: sum by (host_name, sandtrail_exporter) (max_over_time(sandtrail_exporter_rejected_total[10m]) - max_over_time(sandtrail_exporter_rejected_total[1h] offset 10m) or max_over_time(sandtrail_exporter_rejected_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The receiver of {{ $labels.sandtrail_exporter }} on {{ $labels.host_name }} refused events.
            Read its log for the reason, fix that, then send them again with `sandtrail export`.

      # The floor of 100 events keeps a handful on a quiet host from raising this.
      - alert: SandtrailLowShareExplained
        expr: >-
          1 - sum by (host_name) (max_over_time(sandtrail_causes_total{sandtrail_cause="unexplained"}[30m]) - max_over_time(sandtrail_causes_total{sandtrail_cause="unexplained"}[1h] offset 30m) or max_over_time(sandtrail_causes_total{sandtrail_cause="unexplained"}[30m]))
          / clamp_min(sum by (host_name) (max_over_time(sandtrail_causes_total[30m]) - max_over_time(sandtrail_causes_total[1h] offset 30m) or max_over_time(sandtrail_causes_total[30m])), 100) < 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Only {{ $value | humanizePercentage }} of kernel events on {{ $labels.host_name }} have a known cause.
            Check that the agents' calls reach sandtrail by a hook, a tap or a log. If they do, see what ran outside them.
