"""`python -m experiments.abstraction` runs `pcmeta abstraction`."""

import sys

from pcmeta.cli import main

if __name__ == "__main__":
    main(["abstraction", *sys.argv[1:]])
