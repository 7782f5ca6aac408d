"""Execution on CPU cores, GPUs and hosts, with every compiler option and XLA workaround."""
