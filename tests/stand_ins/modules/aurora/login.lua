setenv("CC", "icx")
setenv("CXX", "icpx")
setenv("FI_CXI_DEFAULT_CQ_SIZE", "131072")
