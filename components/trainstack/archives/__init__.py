"""The files that are sent with a job: snapshots of the user's code, Python functions, and trainstack's runtime."""
