"""What travels with a job: snapshots of the user's code, Python functions, and our own runtime."""
