runtime: python
version: 1.0.0
description: GPU quotas and other rules for training runs
