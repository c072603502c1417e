"""The names of `--model`'s sizes, which the examples and `ezpz benchmark` both take."""

SIZE_NAMES = ("debug", "s", "m", "l", "xl", "xxl", "xxxl")

_LONG_NAMES = ("debug", "small", "medium", "large", "xlarge", "xxlarge", "xxxlarge")


def short_size_name(name: str) -> str:
    """Return the short name of a model size, such as `s` for `small`."""
    return dict(zip(_LONG_NAMES, SIZE_NAMES, strict=True)).get(name, name)
