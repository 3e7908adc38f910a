"""Serves trainstack's rules to `pulumi --policy-pack`. The limits are in limits.json."""

from trainstack_policy.pack import serve

serve()
