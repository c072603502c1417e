setenv("ROCM_VERSION", "6.2.4")
setenv("ROCM_PATH", pathJoin(os.getenv("SOFT"), "rocm-6.2.4"))
