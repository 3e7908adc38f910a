"""Airflow 3: a DAG for each run, with a task for each node."""
