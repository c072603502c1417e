prereq("spack-pe-base")
