module_version("rocm/6.2.4", "default")
