"""What ezpz remembers of runs, so that they can be listed, published and run again.

`launch` and `submit` write what is stored here, and this package imports neither.

- `record`, `inputs`, `metrics`, `hf_revisions`: a launch's record, and its parts.
- `submitted`: the folder of a run from `ezpz submit`.
- `listing`, `monitor`: the user's runs with their states, and following or cancelling one.
- `live`, `time_spent`: the status of a running launch, and where a run's time went.
- `image_use`: the stored images that runs still need.
- `export`, `secret_scan`, `archive`: choosing, checking and packing a run's files.
- `rerun`, `compare`: a record as seen from this machine, and the verdict on a rerun's metrics.
"""
