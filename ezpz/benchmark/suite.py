"""The examples that a benchmark can run, and how it runs each."""

from typing import NamedTuple

RUNTIME_PACKAGES = ("torch", "xarray", "h5py", "matplotlib")


class BenchmarkExample(NamedTuple):
    """A bundled example, with the flags and packages that a benchmark of it needs."""

    name: str
    flags: str = ""
    packages: tuple[str, ...] = ()
    has_sizes: bool = False
    hf_model_flag: str | None = None
    is_default: bool = True

    def arguments(self, size: str, hf_model: str | None) -> list[str]:
        """Return the example's command-line arguments for a model size or a Hugging Face model."""
        words = self.flags.split() + (["--model", size] if self.has_sizes else [])
        return words + ([self.hf_model_flag, hf_model] if self.hf_model_flag and hf_model else [])


_HF = BenchmarkExample(
    "hf", "--max_steps 20", ("accelerate", "transformers"), hf_model_flag="--model_name_or_path"
)
EXAMPLES = {
    example.name: example
    for example in (
        BenchmarkExample("minimal", is_default=False),
        # Its rate is tuned for one size, but every size must learn.
        BenchmarkExample("test", "--required-accuracy 0.5", has_sizes=True),
        BenchmarkExample("fsdp", has_sizes=True),
        BenchmarkExample("vit", "--fsdp", has_sizes=True),
        BenchmarkExample("fsdp_tp", "--train-iters 100", has_sizes=True),
        BenchmarkExample("diffusion", has_sizes=True),
        _HF,
        _HF._replace(name="hf_trainer"),
        BenchmarkExample(
            "inference", "", ("transformers",), hf_model_flag="--model", is_default=False
        ),
        BenchmarkExample(
            "deepspeed", "--train-iters 100", ("deepspeed",), has_sizes=True, is_default=False
        ),
    )
}
