# Any Debian-like image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.11-slim
FROM ${BASE} AS base
RUN useradd --uid 10001 --create-home app && install -d -o app -g app -m 700 /data
ENV PATH=/opt/venv/bin:$PATH

FROM base AS installer
ENV PIP_CONSTRAINT=/src/constraints.txt \
    PIP_BUILD_CONSTRAINT=/src/constraints.txt \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY constraints.txt ./
RUN python -m venv /opt/venv

# The simulated hardware lab of deploy/compose.yaml. Nothing of it is in the proxy's image.
FROM installer AS lab
RUN pip install 'fastmcp[tasks]'
COPY deploy/hardware_server.py ./
ENV FASTMCP_CHECK_FOR_UPDATES=off
USER 10001
ENTRYPOINT ["python", "hardware_server.py"]

FROM installer AS build
COPY pyproject.toml README.md ./
COPY proxy proxy
RUN pip install '.[redis,otel]'

FROM base AS proxy
COPY --from=build /opt/venv /opt/venv
# Temporary files go to the volume, since the root file system may be read-only.
ENV TMPDIR=/data \
    MCP_TASK_PROXY_HOST=0.0.0.0 \
    MCP_TASK_PROXY_PORT=8080 \
    MCP_TASK_PROXY_STORE_URL=sqlite:////data/store.db
USER 10001
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s CMD ["python", "-c", "\
import http.client, os, sys; \
proxy = http.client.HTTPConnection('127.0.0.1', int(os.environ['MCP_TASK_PROXY_PORT'])); \
proxy.request('GET', '/healthz'); \
sys.exit(proxy.getresponse().status != 200)"]
# No shell in between: the proxy itself gets SIGTERM, and drains.
ENTRYPOINT ["mcp-task-proxy"]
CMD ["serve"]
