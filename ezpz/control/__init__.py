"""The control connection. `hub` is its end on the head node, and `link` its end on each node.

Both ends need only the standard library. The run's secret reaches the nodes in the launcher's
environment, and is never sent or put on a command line.
"""
