"""`python -m ezpz.launch`, which is `python -m ezpz launch`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "launch")
    runpy.run_module("ezpz", run_name="__main__")
