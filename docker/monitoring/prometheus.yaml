global:
  scrape_interval: 5s # also in grafana-datasources.yaml

scrape_configs:
  - job_name: aquaserve
    static_configs:
      - targets: ["aquaserve:8000"]
