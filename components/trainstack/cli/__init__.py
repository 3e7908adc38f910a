"""The `trainstack` command: what Pulumi lacks. It never takes a stack's lock."""
