# Two nodes on a team's Airflow workers. Export AIRFLOW_USERNAME and AIRFLOW_PASSWORD, or AIRFLOW_TOKEN.
config:
  target:
    kind: airflow
    url: http://localhost:8080
    dags_folder: ~/airflow/dags
    root: /shared/runs
    worker_queue: gpu
  queues:
    gpus: {gpus: 4}
  runs:
    mlp:
      trainer: {workload: mlp}
      nodes: 2
      gpus_per_node: 1
      queue: gpus
      time_limit: 1h
      retries: 1
      wait: completed
      airflow: {retry_delay: 5m, tags: [ddp], owner: ml-team}
