"""Images in registries, and their names in the store."""
