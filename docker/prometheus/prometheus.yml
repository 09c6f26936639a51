global:
  scrape_interval: 5s

scrape_configs:
  - job_name: tailrace
    static_configs:
      - targets: ["node-a:7400", "node-b:7400", "node-c:7400"]
