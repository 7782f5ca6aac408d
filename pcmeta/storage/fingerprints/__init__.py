"""Fingerprints of tasks and agents, which detect code that changed after a run was trained."""
