"""Arithmetic on specs: names, identity, fit and what a node is told. Nothing here does I/O."""
