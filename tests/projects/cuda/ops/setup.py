from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="doubling",
    version="1",
    ext_modules=[CUDAExtension("doubling", ["binding.cpp", "kernel.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
