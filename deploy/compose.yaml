# A server for each role behind nginx, with PostgreSQL and Redis. docs/guides/deployment.md has the steps.
name: pooldeck

x-server: &server
  image: pooldeck
  restart: unless-stopped
  environment:
    POOLDECK_DATABASE_URL: postgresql://pooldeck:${POSTGRES_PASSWORD:?Put it in deploy/.env}@postgres/pooldeck
    POOLDECK_REDIS_URL: redis://redis
    POOLDECK_SECRET_KEY: ${POOLDECK_SECRET_KEY:?Put it in deploy/.env}
    POOLDECK_PUBLIC_URL: ${POOLDECK_PUBLIC_URL:-http://localhost:8600}
    # Only the proxy has a published port, and it replaces the X-Forwarded-For of its clients.
    FORWARDED_ALLOW_IPS: "*"
    POOLDECK_PLAIN_HTTP: "1"
    POOLDECK_STORAGE:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}

services:
  web:
    <<: *server
    build: ..
    pull_policy: build
    hostname: web
    command: [pooldeck, up, --no-browser, --roles, web]
    volumes: [home-1:/var/lib/pooldeck, files:/var/lib/pooldeck/server/blobs]
  ingest:
    <<: *server
    pull_policy: never
    hostname: ingest
    command: [pooldeck, up, --roles, ingest]
    volumes: [home-2:/var/lib/pooldeck, files:/var/lib/pooldeck/server/blobs]
    depends_on:
      web: {condition: service_healthy}
  worker:
    <<: *server
    pull_policy: never
    hostname: worker
    command: [pooldeck, up, --roles, worker]
    volumes: [home-3:/var/lib/pooldeck, files:/var/lib/pooldeck/server/blobs]
    depends_on:
      web: {condition: service_healthy}

  proxy:
    image: nginx:1.28
    restart: unless-stopped
    ports: ["${POOLDECK_LISTEN:-127.0.0.1:8600}:80"]
    volumes: [./nginx.conf:/etc/nginx/conf.d/default.conf:ro]
    depends_on:
      web: {condition: service_healthy, restart: true}
      ingest: {condition: service_healthy, restart: true}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: pooldeck
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP: while it sets itself up, it answers only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=pooldeck]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]

volumes:
  database:
  files:
  home-1:
  home-2:
  home-3:
