apiVersion: 1
providers:
  - {name: sandtrail, folder: sandtrail, type: file, options: {path: /etc/dashboards}}
