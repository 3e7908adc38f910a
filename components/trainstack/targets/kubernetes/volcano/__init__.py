"""Volcano's gang-scheduled Jobs, in its own queues."""
