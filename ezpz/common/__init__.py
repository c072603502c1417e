"""The plumbing that every other package shares. It needs only the standard library.

There is one of each: `text` reads users' files, `output` prints, `commands` runs a program to its
end, `files` writes and locks, and `arguments` finds the paths in a command line. `errors` has the
exceptions that users see, `environment` the variables that ezpz's processes share, `processes`
signals and process trees, `secrets` what must stay out of logs and records, and `step_counters`
the names of the metrics that count a run's progress.

Every agent and every rank imports these modules, so they import slow ones only when needed.
"""
