"""Where you type `ezpz`: the store, projects and their locks, and builds."""
