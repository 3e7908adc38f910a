"""The component resources that users declare, and what they share within one Pulumi program."""
