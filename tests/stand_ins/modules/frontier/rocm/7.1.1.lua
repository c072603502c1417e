setenv("ROCM_VERSION", "7.1.1")
setenv("ROCM_PATH", pathJoin(os.getenv("SOFT"), "rocm-7.1.1"))
