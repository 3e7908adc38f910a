"""The node launcher: starts one node's workers, keeps their log and records how they ended."""
