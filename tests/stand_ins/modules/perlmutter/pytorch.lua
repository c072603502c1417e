-- It loads NERSC's nccl module.
setenv("NCCL_NET", "AWS Libfabric")
setenv("NCCL_NET_GDR_LEVEL", "PHB")
setenv("PYTHONUSERBASE", pathJoin(os.getenv("SOFT"), "python"))
prepend_path("LD_LIBRARY_PATH", pathJoin(os.getenv("SOFT"), "lib"))
