"""`python -m pcmeta` is the `pcmeta` command."""

from pcmeta.cli import main

main()
