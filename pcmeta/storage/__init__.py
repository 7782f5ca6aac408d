"""Run directories: manifests, checkpoints, fingerprints, locks, and migrations of old formats."""
