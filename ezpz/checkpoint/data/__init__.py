"""Follows a data loader's position, so that a resumed run goes on with the very next batch.

`base` has what all kinds of loader share. `indexed` follows a DataLoader over a map-style data set
by its indices, and `iterated` any other loader. `tracking` chooses among them.
"""
