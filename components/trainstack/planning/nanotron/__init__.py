"""Builds a nanotron config from the `nanotron` entry, and checks it."""
