"""Runnable studies: `python -m experiments.NAME`.

They use only the names that `pcmeta` exports, `pcmeta.protocols`, and the command-line helpers in
`pcmeta.cli`.
"""
