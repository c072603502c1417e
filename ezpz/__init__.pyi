from ezpz import (
    checkpoint as checkpoint,
    configs as configs,
    dist as dist,
    distributed as distributed,
    examples as examples,
    flops as flops,
    history as history,
    log as log,
    models as models,
    profile as profile,
    tp as tp,
    tracker as tracker,
    utils as utils,
)
from ezpz._version import __version__ as __version__
from ezpz.checkpoint import *
from ezpz.common.errors import EzpzError as EzpzError
from ezpz.configs import PathLike as PathLike, load_ds_config as load_ds_config
from ezpz.distributed import *
from ezpz.examples import get_example_outdir as get_example_outdir
from ezpz.flops import (
    FlopCounter as FlopCounter,
    compute_mfu as compute_mfu,
    estimate_model_flops as estimate_model_flops,
    get_peak_flops as get_peak_flops,
    try_estimate as try_estimate,
)
from ezpz.history import History as History, StopWatch as StopWatch, log_metrics as log_metrics
from ezpz.log import (
    get_file_logger as get_file_logger,
    get_logger as get_logger,
    silence_noisy_loggers as silence_noisy_loggers,
)
from ezpz.models import summarize_model as summarize_model
from ezpz.models.minimal import SequentialLinearNet as SequentialLinearNet
from ezpz.profile import (
    get_context_manager as get_context_manager,
    get_profiling_context as get_profiling_context,
    profiling_context_from_args as profiling_context_from_args,
)
from ezpz.tp import (
    destroy_tensor_parallel as destroy_tensor_parallel,
    get_context_parallel_group as get_context_parallel_group,
    get_context_parallel_rank as get_context_parallel_rank,
    get_context_parallel_ranks as get_context_parallel_ranks,
    get_context_parallel_world_size as get_context_parallel_world_size,
    get_data_parallel_group as get_data_parallel_group,
    get_data_parallel_rank as get_data_parallel_rank,
    get_data_parallel_ranks as get_data_parallel_ranks,
    get_data_parallel_world_size as get_data_parallel_world_size,
    get_device_mesh as get_device_mesh,
    get_pipeline_parallel_group as get_pipeline_parallel_group,
    get_pipeline_parallel_rank as get_pipeline_parallel_rank,
    get_pipeline_parallel_ranks as get_pipeline_parallel_ranks,
    get_pipeline_parallel_world_size as get_pipeline_parallel_world_size,
    get_tensor_parallel_group as get_tensor_parallel_group,
    get_tensor_parallel_rank as get_tensor_parallel_rank,
    get_tensor_parallel_ranks as get_tensor_parallel_ranks,
    get_tensor_parallel_world_size as get_tensor_parallel_world_size,
    initialize_tensor_parallel as initialize_tensor_parallel,
    tensor_parallel_is_initialized as tensor_parallel_is_initialized,
)
from ezpz.tracker import (
    CSVBackend as CSVBackend,
    MLflowBackend as MLflowBackend,
    TrackerBackend as TrackerBackend,
    WandbBackend as WandbBackend,
    register_backend as register_backend,
    setup_tracker as setup_tracker,
)
from ezpz.tracker.dispatch import NullTracker as NullTracker, Tracker as Tracker
from ezpz.utils import *
