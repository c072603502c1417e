"""Checkpoints and weight files on disk, for `ezpz.checkpoint`, `wrap_model` and the CLI.

`folders` manages the `step-N` folders, `index` says what their files hold, and `checksums` verifies
those; none of them needs torch. `shards` and `tiling` work out which rank has which part of a
tensor. `data_files` writes a rank's tensors, and `torch_index` the index for torch's own tools.

`reader` reads a checkpoint's tensors through `stored_tensors` or `earlier_formats`, and `weights` a
model's weights from any format, with the help of `safetensors_format` and `tensors`. `background`
has the thread of a background save.
"""
