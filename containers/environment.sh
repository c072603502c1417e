#!/bin/sh
# Sourced whenever the image starts. Unless the base sets PATH, it is still empty here.
export PATH="/env/bin:/venv/bin:${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}"
export VIRTUAL_ENV=/venv
[ ! -x /env/cuda/bin/nvcc ] || export CUDA_HOME=/env/cuda
