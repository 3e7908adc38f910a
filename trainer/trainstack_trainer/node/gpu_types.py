"""Names of GPU types."""

import re


def same_gpu_type(wanted: str, offered: str) -> bool:
    """Whether every word of `wanted` is in `offered`: h100 matches NVIDIA H100 80GB HBM3, and A10 no A100."""
    return set(re.findall(r"[^\W_]+", wanted.lower())) <= set(re.findall(r"[^\W_]+", offered.lower()))
