# For Compose, where a service's name resolves to all its replicas.
global: {scrape_interval: 5s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: foretype
    dns_sd_configs:
      - {names: [gateway, scheduler, prefill-worker, decode-worker], type: A, port: 9100, refresh_interval: 5s}
