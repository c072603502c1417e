"""A user's project: its ezpz.toml, its lock, its code, and the image with its packages.

A launch reads a project with these modules, which never run any of the project's code:

- code: where the project is, and which files are its code
- config: ezpz.toml; dependencies, conda, tool_locks: the files that it refers to
- lock: ezpz.lock, and whether it and the image are up to date; old_locks: formats 1 and 2

`ezpz init`, `add` and `lock` (init, locking) ask the project's own packaging tool what it installs
(tools, declared, poetry_query), choose a torch (torch_version), and resolve the rest (resolve, uv).
`image` extends a build of `ezpz.images` with the project's packages, and `freeze` with its code.
"""
