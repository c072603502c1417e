"""Docker. `engine` runs everywhere, and `client` where you type `ezpz`."""
