"""Builds container images: a cached layer with a base system and torch, and ezpz on top.

Each engine implements `builder.ImageBuilder`. `ezpz.project` adds a project's packages to a build,
and nothing here imports it. Finished images are kept by `ezpz.store`.

- recipe: a vendor's recipe, pinned packages, and the other inputs of a build
- build: one build from start to end; layers: its cached part; bases: what it starts from
- builder: what a build asks of an engine; steps: runs its commands and reports failures
- download: wheels, with the host's pip; source_archives: sdists, without running them
- package_sources: unpacks a source and reads its metadata; source_builds: compiles it in the image
- contents: a finished image's files and packages; toolkits: the torch for a site's CUDA or ROCm
- backend_probe, import_check, standalone: scripts that run inside an image
"""
