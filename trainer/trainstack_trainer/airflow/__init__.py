"""What the tasks of a run's DAG do. It is imported from the zip beside the DAG, so workers need nothing installed."""
