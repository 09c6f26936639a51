apiVersion: 1
providers:
  - name: Tailrace
    type: file
    options:
      path: /etc/grafana/dashboards
