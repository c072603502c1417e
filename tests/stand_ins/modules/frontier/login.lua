setenv("CC", "craycc")
setenv("CXX", "CC")
-- As after `module load rocm rccl-net-plugin`, which many keep in their ~/.bashrc.
load("rocm", "rccl-net-plugin")
