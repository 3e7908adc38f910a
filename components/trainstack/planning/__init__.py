"""Turns specs into plans: names, fingerprints, checks of capacity and memory, costs, and the node's manifest."""
