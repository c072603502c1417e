"""The kinds of variable whose paths mean the same in a container as on the host."""

import re

DATA = re.compile(
    r"HF_\w*(HOME|CACHE|PATH)|(HUGGINGFACE_HUB|TRANSFORMERS|KAGGLEHUB)_CACHE"
    r"|XDG_(CACHE|CONFIG|DATA|STATE)_HOME|(TORCH|TRITON|KERAS|SENTENCE_TRANSFORMERS)_HOME|NLTK_DATA"
    r"|(WANDB|TIKTOKEN|TFDS|TORCHINDUCTOR)_\w*DIR|TORCH_EXTENSIONS_DIR|MPLCONFIGDIR|P?SCRATCH"
    r"|(?!APPTAINER|SINGULARITY|LMOD)\w+_CACHE_(DIR|ROOT|PATH)|MIOPEN_USER_DB_PATH"
    r"|NCCL_(DEBUG|\w+_DUMP)_FILE|TORCH_TRACE"
    r"|(DATA(SETS?)?|MODELS?|CHECKPOINTS?|CKPT|OUTPUT|CACHE)_(DIR|ROOT|PATH|HOME)"
)
"""Data, caches and logs, which may not exist yet. The launch looks for them, once."""

JOB_FOLDERS = re.compile(
    r"(?!APPTAINER|SINGULARITY|TMUX|_)\w*(SCRATCH|TMP_?DIR|TEMP_?DIR|JOBFS)\w*|(SNIC_|NAISS_)?TMP|TEMP"
    r"|LOCAL(_?DIR)?|MEMFS|PFSDIR|SLURM_SUBMIT_DIR|PBS_O_WORKDIR"
)
"""The folders that schedulers and sites give a job. They may differ by node, so each node looks."""

FILES = re.compile(
    r"[NR]CCL_(CONF|TOPO|GRAPH|TUNER_CONFIG)_FILE|(PBS_NODE|(SLURM_)?HOST)FILE"
    r"|\w+_(CREDENTIALS|TOKEN|KEY|SECRET)_FILE|GOOGLE_APPLICATION_CREDENTIALS|AWS_CONFIG_FILE"
    r"|BOTO_CONFIG|RCLONE_CONFIG|KUBECONFIG|NETRC|KRB5CCNAME|KRB5_CONFIG|X509_USER_(PROXY|CERT|KEY)"
    r"|MLFLOW_TRACKING_(CLIENT|SERVER)_CERT_PATH"
)
"""Single files of settings or credentials. Each node looks, and shows the file alone."""

CA_BUNDLES = re.compile(
    r"\w*(CA_BUNDLE|CA_CERTS(_FILE)?|SSL_CERT_FILE|SSL_CAINFO|SSL_ROOTS_FILE_PATH)|PIP_CERT"
)
"""Files of certificate authorities. The image often has another file at the same path."""

SOFTWARE = re.compile(
    r"(EZPZ|SLURMD?|SRUN|PBS|PALS|PMIX?|OMPI|HYDRA|APPTAINER\w*|SINGULARITY\w*|XDG|SSL|LD)_.*"
    r"|(NCCL|RCCL|CCL|FI|OFI|I_MPI|MPIR|UCX|ONEAPI|SYCL|ROCM|HIP|CUDA|CMAKE|PKG_CONFIG)_.*"
    r"|(_|LMOD|MODULE|CONDA|MAMBA|SPACK|EBROOT|EBDEVEL|PYTHON).*|(C|F|MAN|INFO|NLS|LOC|OLD)?(PATH|PWD)"
    r"|(BASH_|VIRTUAL_)?ENV|CC|CXX|FC|F77|F90|HOME|SHELL|MAIL|TZDIR|TERMINFO\w*"
)
"""Those of the host's shell, scheduler, package managers and compilers. They never name data."""

SYSTEM_PATH = re.compile(r":*/(bin|etc|lib|opt|run|sbin|snap|soft|sw|usr|var(?!/tmp))\b")
"""How a value begins if it names a place of the system's or of the site's software."""


def is_users_place(name: str) -> bool:
    """Whether the user's value beats one that the image sets."""
    return any(kind.fullmatch(name) for kind in (DATA, JOB_FOLDERS, FILES))
