"""`python -m sharded_sf.study`, which is how `accelerate launch` starts a study."""

from sharded_sf.study import main

if __name__ == "__main__":
    main()
