"""Where you type `ezpz`: what the commands print."""
