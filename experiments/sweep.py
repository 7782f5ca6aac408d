"""`python -m experiments.sweep` runs `pcmeta sweep`."""

import sys

from pcmeta.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
