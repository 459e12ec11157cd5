# Settings go in docker/.env: the key, and any other AQUASERVE_ variable. See docs/deployment.md.
name: aquaserve

services:
  aquaserve:
    image: aquaserve:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
    pull_policy: build # never a registry's image of the same name
    env_file: .env
    environment:
      AQUASERVE_MODEL: ${AQUASERVE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      AQUASERVE_API_KEY: ${AQUASERVE_API_KEY:?the port is open to the network, so set a key in docker/.env}
    ports: ["8000:8000"]
    volumes: ["data:/data"]
    shm_size: 2gb
    init: true # reaps the processes that Ray leaves
    stop_grace_period: 45s # longer than the server's drain
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: "${GPUS:-${AQUASERVE_TENSOR_PARALLEL_SIZE:-1}}", capabilities: [gpu] }

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.13.1
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  # Anyone who reaches it may look, and there is no account to log in to.
  grafana:
    profiles: [monitoring]
    image: grafana/grafana:13.2.3
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/aquaserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/aquaserve.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/aquaserve.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/aquaserve.json:ro
    restart: unless-stopped

volumes:
  data:
  prometheus:
