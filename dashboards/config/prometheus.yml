rule_files: [alerts.yml]

storage:
  tsdb: {out_of_order_time_window: 30m}
