setenv("CC", pathJoin(os.getenv("SOFT"), "nvc"))
setenv("CXX", pathJoin(os.getenv("SOFT"), "nvc++"))
setenv("NCCL_NET", "AWS Libfabric")
