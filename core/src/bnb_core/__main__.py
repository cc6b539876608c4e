"""`python -m bnb_core`."""

import sys

from .cli.main import main as main

if __name__ == "__main__":
    sys.exit(main())
