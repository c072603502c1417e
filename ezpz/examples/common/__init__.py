"""The flags, data sets and pieces of the training loop that the examples share."""
