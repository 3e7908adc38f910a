"""Slurm, from a login node or over OpenSSH."""
