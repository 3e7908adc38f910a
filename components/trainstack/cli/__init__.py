"""The `trainstack` command, for what the Pulumi CLI does not do. It never takes a stack's lock."""
