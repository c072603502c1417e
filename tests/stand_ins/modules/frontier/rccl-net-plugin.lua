local root = pathJoin(os.getenv("SOFT"), "rocm-" .. (os.getenv("ROCM_VERSION") or ""))
setenv("OLCF_OFI_NCCL_ROOT", root)
setenv("NCCL_NET", "OFI")
prepend_path("LD_LIBRARY_PATH", pathJoin(root, "lib"))
