# The server. Nodes and engines' containers fetch what they need from it.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY . /source
RUN python -m venv /opt/pooldeck \
 && /opt/pooldeck/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[aws,kubernetes,postgres,redis]"

FROM ${BASE}
COPY --from=build /opt/pooldeck /opt/pooldeck
RUN useradd --system --uid 10001 --user-group --home-dir /var/lib/pooldeck pooldeck \
 && install -d -o pooldeck -g pooldeck /var/lib/pooldeck /var/lib/pooldeck/server /var/lib/pooldeck/server/blobs
USER 10001:10001
ENV PATH=/opt/pooldeck/bin:$PATH POOLDECK_HOME=/var/lib/pooldeck POOLDECK_HOST=0.0.0.0 POOLDECK_PORT=8600
EXPOSE 8600
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "from pooldeck.client import api, config; exit(not api.Api(config.SignIn(config.own_server_url(), 'none')).is_up())"]
CMD ["pooldeck", "up", "--no-agent", "--no-browser"]
