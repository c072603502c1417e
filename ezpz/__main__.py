"""Runs the `ezpz` command as `python -m ezpz`."""

from ezpz.cli import main

if __name__ == "__main__":
    main()
