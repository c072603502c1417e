"""Runs one module's `main()` under `python -I -S`, so that a node reads few shared files."""

import gc
import importlib
import sys

if __name__ == "__main__":
    sys.path.append(__file__.removesuffix("/ezpz/node/entry.py"))
    gc.disable()  # Imports make many objects and no garbage.
    program = importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    sys.exit(program.main(sys.argv[2:]))
