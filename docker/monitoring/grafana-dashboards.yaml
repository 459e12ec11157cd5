apiVersion: 1
providers:
  - name: aquaserve
    type: file
    options:
      path: /etc/grafana/dashboards
