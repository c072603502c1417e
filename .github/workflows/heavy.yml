name: Heavy tests

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  heavy:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    # The tests need root on Debian, with the rights to make namespaces and run engines.
    container:
      image: debian:12
      options: --privileged --volume /var/tmp:/var/tmp
    steps:
      - name: Install what ci/setup takes for granted
        run: |
          apt-get update
          apt-get install --yes bzip2 ca-certificates curl g++ git python3 python3-venv
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # Some tests run an earlier release.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ci/test
      - run: ci/test --heavy
