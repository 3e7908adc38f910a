"""Deploys, changes and destroys runs while processes are killed and the disk is filled. See docs/soak.md."""
