# export DATA=/folder/with/coco/and/vqa CALLER="$(id -u):$(id -g)"
# docker compose run --rm eval              extract, train and eval, in order
# docker compose run --rm extract-cluster   extract on a scheduler and two workers
x-stage: &stage
  image: vqa-pipeline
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
    entrypoint: [dask, worker, "tcp://scheduler:8786", --no-dashboard]
    command: []
    networks: [cluster]
    depends_on: [scheduler]
    deploy: {replicas: 2}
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
