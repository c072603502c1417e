"""Where you type `ezpz`: a file for each command, which parses and calls."""
