"""The component resources, and what they share within one Pulumi program."""
