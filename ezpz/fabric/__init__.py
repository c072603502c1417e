"""Puts a container's collectives on the cluster's fast network, the fabric.

A recipe is a set of host libraries and variables that may do so. A site's file lists them, or else
`default_recipes` makes some. `candidates` looks for their libraries, and `trial` picks one: it runs
`probe` under each, has `logs` judge the output, and keeps the winner in `cache`. `plan` turns the
choice into binds and variables. They all share the types in `choice`.

This package starts nothing on a node. `launch.fabric_trial` runs the probes for it, and
`node.fabric_libraries` links the libraries into the container.
"""
