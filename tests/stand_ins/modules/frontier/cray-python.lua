prepend_path("PYTHONPATH", pathJoin(os.getenv("SOFT"), "python"))
