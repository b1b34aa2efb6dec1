# The server on port 8000, Prometheus on 9090 and Grafana on 3000, all on loopback.
name: counterpoint

services:
  counterpoint:
    build: .
    image: counterpoint:0.1.0-cpu
    pull_policy: build
    ports: ["127.0.0.1:8000:8000"]
    env_file:
      - { path: .env, required: false } # any COUNTERPOINT_* setting
    environment:
      # Safe only while the port is published on loopback. A key, if set, still applies.
      COUNTERPOINT_ALLOW_ANONYMOUS: "true"
      # The Host header of Prometheus's scrape, plus any names from .env or the shell.
      COUNTERPOINT_ALLOWED_HOST: counterpoint,${COUNTERPOINT_ALLOWED_HOST:-}
      COUNTERPOINT_HOST: 0.0.0.0
      COUNTERPOINT_PORT: "8000"
      # Inherited from the shell, if set.
      COUNTERPOINT_API_KEY:
      COUNTERPOINT_EXPERT:
      COUNTERPOINT_AMATEUR:
      HF_TOKEN:
    volumes: ["cache:/cache"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 50s # the 30 s drain timeout, plus time to exit
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.16.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro,z
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.3.2
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # There is no account, and so no password: anyone who can reach the port has read-only access.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/counterpoint.json
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro,z
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro,z
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
