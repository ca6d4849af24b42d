# Redis Cluster with three masters, in place of the single Redis:
#   docker compose -f docker-compose.yml -f docker-compose.cluster.yml up -d

x-cluster: &cluster
  environment:
    SHELFEDGE_CONFIG: /etc/shelfedge/shelfedge.toml
    SHELFEDGE_EXPORTER: ${SHELFEDGE_EXPORTER:-true}
    SHELFEDGE_REDIS__MODE: cluster
    SHELFEDGE_REDIS__URLS: redis://redis:6379,redis://redis-2:6379,redis://redis-3:6379

# As `redis` in docker-compose.yml, whose anchors do not reach this file.
x-node: &node
  <<: *cluster
  image: ${SHELFEDGE_IMAGE:-shelfedge}
  pull_policy: never
  command: run redis
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 512m
  logging:
    options: {max-size: 50m, max-file: "3"}
    driver: json-file
  depends_on:
    secrets: {condition: service_completed_successfully}
  volumes:
    - ${SHELFEDGE_SETTINGS:-./deploy/settings}:/etc/shelfedge:ro
    - redis-secret:/run/secrets/redis:ro

services:
  redis: *cluster
  redis-2: *node
  redis-3: *node
  origin: *cluster
  control: *cluster
