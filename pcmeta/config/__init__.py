"""Settings, presets, task and agent specs, and their validation. No module here imports JAX."""
