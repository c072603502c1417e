prepend_path("CMAKE_PREFIX_PATH", os.getenv("SOFT"))
