#!/bin/sh
# The steps of every vendor's image, run inside it. The build's files are in /mnt.
# /venv has torch and the runtime's packages, /env a project's own, and /ezpz this ezpz.
set -eu
export HOME=/mnt/tmp TMPDIR=/mnt/tmp LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive
# So that two builds give the same bytes. 1980 is the earliest year that a wheel can hold.
export SOURCE_DATE_EPOCH=315532800 PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1
export UV_NO_INSTALLER_METADATA=1
# In a file, since an engine would keep its variables in the image.
# shellcheck source=/dev/null
[ ! -f /mnt/proxy.sh ] || . /mnt/proxy.sh
umask 022
mkdir -p /mnt/tmp
# The host's user could not delete what a container's root left.
trap 'find /mnt/tmp -mindepth 1 -delete' EXIT

python=/venv/bin/python3
die() { echo "ezpz: $*" >&2 && exit 1; }

# Wheels are installed by name, since a path would be recorded in their direct_url.json.
names_in() {
  for wheel in "$1"/*.whl; do
    wheel=${wheel##*/}
    [ "$wheel" = '*.whl' ] || echo "${wheel%%-*}"
  done
}

# With pip, since uv hangs on some mounts of a layer; see docs/troubleshooting.md.
install_into() {
  names_in "$2" >/mnt/tmp/names
  mkdir -p "$1" /mnt/tmp/target
  $python -m pip install --isolated --no-index --no-deps --no-compile --no-cache-dir \
    --find-links "$2" --requirement /mnt/tmp/names --target /mnt/tmp/target
  # --target by itself would not merge the folders that packages share.
  cp -R /mnt/tmp/target/. "$1"
}

# Nothing can be cached later, in a read-only image. Unchecked hashes spare a stat per import.
# Some packages carry sources for other versions of Python, so errors are no failure.
compile_bytecode() {
  $python -m compileall -qq -f -j0 --invalidation-mode unchecked-hash "$@" || true
}

apt_install() {
  # The build's user namespace may have no user but root to drop to.
  apt-get -o APT::Sandbox::User=root update
  apt-get -o APT::Sandbox::User=root install -y --no-install-recommends "$@"
}

case $1 in
  apt-source)
    # apt-source KEY_URL URL RELEASE COMPONENT: where a vendor publishes its driver.
    grep -qs "^VERSION_CODENAME=${4%%/*}$" /etc/os-release ||
      die "the driver is packaged for ${4%%/*} and the base is another system; use the default base"
    apt_install ca-certificates
    mkdir -p /etc/apt/keyrings
    key=/etc/apt/keyrings/ezpz-vendor.asc
    /usr/lib/apt/apt-helper -o APT::Sandbox::User=root download-file "$2" $key
    shift 2
    echo "deb [signed-by=$key] $*" >/etc/apt/sources.list.d/ezpz-vendor.list
    ;;
  system)
    shift
    if ! command -v apt-get >/dev/null; then
      [ $# = 0 ] || die "the base has no apt-get to install $*; use a Debian or Ubuntu base"
      exit
    fi
    # torch.compile needs a C++ compiler and Python's headers.
    set -- "$@" ca-certificates g++ squashfs-tools
    # Without these, NCCL, RCCL and oneCCL take sockets for InfiniBand or RoCE, and say nothing.
    set -- "$@" ibverbs-providers libibverbs1 librdmacm1
    case $(command -v python3) in '' | /usr/bin/python3) set -- "$@" python3 python3-dev ;; esac
    [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>&1 | sort -u)" = installed ] ||
      apt_install "$@"
    # What tells one build from another, and what no job reads.
    rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/*.deb \
      /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/aux-cache \
      /etc/machine-id /etc/passwd- /etc/group- /etc/shadow- /etc/gshadow- \
      /usr/share/locale/* /usr/share/info/* /usr/bin/*lto-dump*
    find /var/log /usr/share/man /usr/share/doc ! -type d ! -name copyright ! -xtype d -delete 2>/dev/null || true
    # A rootless build could not read the files of the users that packages add.
    find /etc /usr /var -xdev ! -uid 0 -exec chown -h 0:0 {} + 2>/dev/null || true
    ;;
  base-python)
    python3 -c 'import sysconfig; print(sysconfig.get_python_version())' || echo none
    ;;
  python)
    # An ezpz image can be the base of another.
    rm -rf /venv /env /ezpz
    first=python3
    if [ -d /mnt/python ]; then
      rm -rf /python
      cp -dR /mnt/python /python
      first=/python/bin/python3
    fi
    { $first -c 'import sys; sys.exit(sys.version_info < (3, 11))' && getconf GNU_LIBC_VERSION; } ||
      die "the base must have glibc and Python 3.11 or newer, as Debian 12 has"
    $first -m venv --without-pip /venv
    ;;
  run)
    shift
    exec $python "$@"
    ;;
  packages)
    names_in /mnt/wheels | /mnt/uv pip install --python $python --offline --no-config --no-cache \
      --no-index --find-links /mnt/wheels --requirement -
    cp /mnt/ezpz.lock /venv/ezpz.lock
    [ ! -s /mnt/base-digest ] || cp /mnt/base-digest /venv/base-digest
    stdlib=$($python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
    site=$($python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    # libfabric opens this name to reach GPU memory, and the wheels have only the one with a version.
    for runtime in "$site"/nvidia/*/lib/libcudart.so.*; do
      [ ! -e "$runtime" ] || ln -sf "$runtime" /usr/lib/libcudart.so
    done
    echo "Compiling bytecode"
    compile_bytecode "$stdlib" "$site"
    # /env comes before this folder, so a project's version of a package wins.
    cat >"$site/ezpz.pth" <<END
/ezpz
import os, site, sys; os.path.isdir("/env") and "/env" not in sys.path and (sys.path.insert(sys.path.index("$site"), "/env"), site.addsitedir("/env"))
END
    printf '#!/venv/bin/python3\nfrom ezpz.cli import main\nmain()\n' >/venv/bin/ezpz
    for name in launch test; do
      printf '#!/venv/bin/python3\nfrom ezpz.cli import %s\n%s()\n' $name $name >/venv/bin/ezpz-$name
    done
    chmod 755 /venv/bin/ezpz /venv/bin/ezpz-*
    mkdir -p /.singularity.d/env
    install -m 755 /mnt/environment.sh /.singularity.d/env/80-ezpz.sh
    ;;
  facts)
    cat /venv/ezpz.lock >/mnt/layer.lock
    $python --version >/mnt/python-version
    cat /venv/base-digest >/mnt/base-digest 2>/dev/null || true
    cat /venv/lib/python3*/site-packages/torch/version.py >/mnt/torch-version
    mkdir -p /mnt/root/var/lib/dpkg
    cat /var/lib/dpkg/status >/mnt/root/var/lib/dpkg/status || true
    ;;
  project-wheels)
    install_into /mnt/addition/env "/mnt/$2"
    ;;
  base-nvcc)
    PATH=$PATH:/usr/local/cuda/bin nvcc --version 2>/dev/null || echo none
    ;;
  nvcc)
    # One folder, as NVIDIA's installer would make it: the compiler, and links to torch's libraries.
    install_into /mnt/nvcc /mnt/nvcc-wheels
    mv /mnt/nvcc/nvidia/cu[0-9]* /mnt/cuda
    cp /mnt/nvcc/bin/ninja /mnt/cuda/bin
    for folder in /venv/lib/python3*/site-packages/nvidia/*/include /venv/lib/python3*/site-packages/nvidia/*/lib; do
      find "$folder" -mindepth 1 -maxdepth 1 | while read -r entry; do
        link=/mnt/cuda/${folder##*/}/${entry##*/}
        mkdir -p "${link%/*}"
        [ -e "$link" ] || ln -s "$entry" "$link"
        case $link in *.so.*) ln -sf "$entry" "${link%.so.*}.so" ;; esac
      done
    done
    ln -s lib /mnt/cuda/lib64
    ;;
  keep-nvcc)
    [ -d /mnt/cuda ] || exit 0
    mkdir -p /mnt/addition/env/bin /mnt/addition/env/cuda
    cp -dR /mnt/cuda/. /mnt/addition/env/cuda
    printf '#!/bin/sh\nexec /env/cuda/bin/nvcc "$@"\n' >/mnt/addition/env/bin/nvcc
    chmod 755 /mnt/addition/env/bin/nvcc
    [ -e /mnt/addition/env/bin/ninja ] || cp /mnt/cuda/bin/ninja /mnt/addition/env/bin
    ;;
  compile)
    # compile ARGUMENTS: runs Python with a source build's tools and variables.
    # No isolation, so that it builds against this very torch.
    shift
    [ -z "$(names_in /mnt/tool-wheels)" ] || install_into /mnt/tools /mnt/tool-wheels
    (
      export PYTHONPATH=/mnt/tools:/mnt/addition/env PATH="/mnt/tools/bin:/mnt/addition/env/bin:$PATH"
      [ ! -d /mnt/cuda ] || export CUDA_HOME=/mnt/cuda PATH="/mnt/cuda/bin:$PATH"
      # shellcheck source=/dev/null
      . /mnt/compile.sh
      exec /venv/bin/python3 "$@"
    )
    ;;
  runtime)
    cd /mnt/addition
    mkdir "ezpz/ezpz-$2.dist-info"
    printf 'Metadata-Version: 2.1\nName: ezpz\nVersion: %s\n' "$2" >"ezpz/ezpz-$2.dist-info/METADATA"
    printf '[mlflow.request_header_provider]\nezpz = ezpz.mlflow_plugin:ApiKeyHeaderProvider\n' \
      >"ezpz/ezpz-$2.dist-info/entry_points.txt"
    for folder in *; do compile_bytecode -d "/$folder" "$folder"; done
    chmod -R u=rwX,go=rX ./*
    ;;
  self-test)
    ! command -v apt-get >/dev/null || echo '#include <Python.h>' |
      g++ -fsyntax-only -x c++ -I "$($python -c 'import sysconfig; print(sysconfig.get_path("include"))')" -
    ! command -v apt-get >/dev/null || python3 -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")'
    [ "$2" != cuda ] || python3 -c 'import ctypes; ctypes.CDLL("libcudart.so")'
    python3 - "$2" <<'END'
import sys, mpi4py, torch, ezpz
import torch.distributed as dist
ezpz.History, ezpz.setup_torch, ezpz.wrap_model
assert dist.is_gloo_available() and (torch.ones(2) @ torch.ones(2)).item() == 2
has_vendors_torch = {
    "cpu": lambda: True,
    "cuda": lambda: torch.version.cuda and dist.is_nccl_available(),
    "rocm": lambda: torch.version.hip and dist.is_nccl_available(),
    "xpu": lambda: torch.version.xpu and dist.is_xccl_available(),
}[sys.argv[1]]()
assert has_vendors_torch, f"torch {torch.__version__} is not {sys.argv[1]}'s, with its collectives"
print("ezpz", ezpz.__version__, "torch", torch.__version__)
END
    ;;
esac
