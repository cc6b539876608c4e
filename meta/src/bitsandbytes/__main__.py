"""`python -m bitsandbytes` is `python -m bnb_core doctor`."""

import sys

from bnb_core.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["doctor", *sys.argv[1:]]))
