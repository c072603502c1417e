"""Broadcasts an image, a file or a folder to the local storage of every node.

`broadcast`, `routing`, `requests`, `sources` and `progress` run on the head node, and the rest on
every node.
"""
