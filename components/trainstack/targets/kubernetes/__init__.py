"""What the targets on Kubernetes share: pods, volumes, snapshots, secrets and the client.

A job cannot be changed, and must not be sent again when only trainstack or the checkout differs. So the program renders
a *request*, and the run's own resource decides whether that becomes a new generation of objects or the old ones stay.
The pulumi-kubernetes resources send whatever it hands them.
"""
