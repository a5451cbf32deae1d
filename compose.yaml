# export DATA=/folder/with/coco/and/vqa CALLER="$(id -u):$(id -g)"
# docker compose run --rm eval              extract, train and eval, in order
# docker compose up serve                   the trained run, at http://127.0.0.1:8000
# docker compose run --rm extract-cluster   extract on a scheduler and WORKERS (2) workers
x-stage: &stage
  # No `image`: services that build one tag at once collide. Their layers are shared all the same.
  build: .
  init: true
  user: ${CALLER:?set CALLER to your uid:gid, so that the files written are yours}
  volumes:
    - ${DATA:?set DATA to the folder that holds coco/ and vqa/}:/data
    - weights:/cache

services:
  extract:
    <<: *stage
    command: [extract, --images, coco/]
  train:
    <<: *stage
    command: [train]
    depends_on:
      extract: {condition: service_completed_successfully}
  eval:
    <<: *stage
    command: [eval, --split, val]
    depends_on:
      train: {condition: service_completed_successfully}
  serve:
    <<: *stage
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    # It has no login, so only this machine may reach it.
    ports: ["127.0.0.1:${PORT:-8000}:8000"]

  # Whoever reaches a scheduler can run code on its workers, so no port is published.
  scheduler:
    <<: *stage
    profiles: [cluster]
    entrypoint: [dask, scheduler, --no-dashboard]
    command: []
    networks: [cluster]
  worker:
    <<: *stage
    profiles: [cluster]
    entrypoint: [sh, -c]
    # Each takes its share of the cores.
    command:
      - >-
        exec dask worker tcp://scheduler:8786 --no-dashboard
        --nthreads $$(( ($$(nproc) + ${WORKERS:-2} - 1) / ${WORKERS:-2} ))
    networks: [cluster]
    depends_on: [scheduler]
    deploy:
      replicas: ${WORKERS:-2}
  extract-cluster:
    <<: *stage
    profiles: [cluster]
    command: [extract, --images, coco/, --scheduler, "tcp://scheduler:8786"]
    networks: [cluster, default]
    depends_on: [worker]

networks:
  cluster: {internal: true}

volumes:
  weights:
