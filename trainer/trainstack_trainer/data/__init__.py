"""Readers of training data. They know nothing of ranks or models."""
