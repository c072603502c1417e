# ezpz:xpu, with torch 2.14.1+xpu. Written by ci/generate from envs/xpu.toml; do not edit.
# `ezpz image build xpu` runs the same steps. Without ezpz, from the top of a checkout:
#   docker build -f containers/xpu.Dockerfile -t ezpz:xpu .

ARG BASE=ubuntu:24.04
FROM $BASE
COPY containers /mnt
COPY ezpz /mnt/addition/ezpz/ezpz
COPY containers /mnt/addition/ezpz/ezpz/containers
COPY envs /mnt/addition/ezpz/ezpz/envs
RUN sh /mnt/recipe.sh apt-source https://repositories.intel.com/gpu/intel-graphics.key https://repositories.intel.com/gpu/ubuntu noble/lts/2523 unified
RUN sh /mnt/recipe.sh system intel-ocloc intel-opencl-icd libze-dev libze-intel-gpu1 libze1
RUN sh /mnt/recipe.sh python
RUN sh /mnt/standalone.sh packages xpu
RUN sh /mnt/standalone.sh runtime xpu
ENV PATH=/env/bin:/venv/bin:$PATH VIRTUAL_ENV=/venv
CMD ["python3"]
