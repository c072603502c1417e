"""Apptainer. `holding` runs on the nodes, and the rest where you type `ezpz`."""
