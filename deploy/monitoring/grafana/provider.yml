apiVersion: 1
providers:
  - {name: foretype, type: file, options: {path: /etc/grafana/dashboards}}
