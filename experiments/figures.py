"""`python -m experiments.figures` runs `pcmeta figures`."""

import sys

from pcmeta.cli import main

if __name__ == "__main__":
    main(["figures", *sys.argv[1:]])
