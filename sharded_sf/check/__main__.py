"""`python -m sharded_sf.check`, which is how `accelerate launch` starts the checks."""

import sys

from sharded_sf.check import main

if __name__ == "__main__":
    sys.exit(main())
