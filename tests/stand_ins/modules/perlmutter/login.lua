setenv("CXX", "CC")
setenv("CUDA_HOME", os.getenv("SOFT"))
