"""NERSC's podman-hpc. It runs where Podman's code does."""
