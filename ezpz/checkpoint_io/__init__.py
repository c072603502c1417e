"""Checkpoints and weight files on disk, for `ezpz.checkpoint`, `wrap_model` and the CLI.

`folders` manages the `step-N` folders and `checksums` verifies their files; neither needs torch.
`reader` reads a checkpoint's tensors, and `weights` a model's weights from any format, with the
help of `safetensors_format` and `tensors`. `background` has the thread of a background save.
"""
