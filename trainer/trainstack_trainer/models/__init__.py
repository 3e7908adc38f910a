"""Plain PyTorch modules, which know nothing of ranks."""
