"""From the `nanotron` entry to a config of nanotron, and the rules that such a config must keep."""
