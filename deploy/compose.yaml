# client -> gateway (nginx, with a short timeout) -> proxy -> lab (a simulated hardware server)
#
#   docker compose -f deploy/compose.yaml up --build --wait
#
# MCP is then at http://127.0.0.1:8080/mcp. docs/reference/deployment.md has the rest.
name: mcp-task-proxy

services:
  gateway:
    image: nginx:stable-alpine
    ports:
      - 127.0.0.1:${GATEWAY_PORT:-8080}:8080
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on:
      proxy:
        condition: service_healthy
    restart: unless-stopped

  proxy:
    build:
      context: ..
      target: proxy
    environment:
      MCP_TASK_PROXY_UPSTREAM_URL: ${UPSTREAM_URL:-http://lab:8000/mcp}
      # Well inside nginx.conf's proxy_read_timeout.
      MCP_TASK_PROXY_KEEPALIVE_SECONDS: 3
      # The name that other containers use. Loopback names are always accepted.
      MCP_TASK_PROXY_ALLOWED_HOSTS: gateway
      # With no value, a variable is passed on from the shell, and only if it is set there.
      MCP_TASK_PROXY_AUTH_TOKENS:
      MCP_TASK_PROXY_MAX_STREAM_SECONDS:
    extra_hosts:
      - host.docker.internal:host-gateway
    volumes:
      - store:/data
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 20s
    restart: unless-stopped

  lab:
    build:
      context: ..
      target: lab
    command: [--host, 0.0.0.0, --port, "8000"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 5s
      start_period: 30s
    restart: unless-stopped

volumes:
  store:
