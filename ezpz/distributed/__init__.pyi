from ezpz.cluster.rank_env import get_rank as get_rank
from ezpz.distributed.collectives import (
    all_reduce as all_reduce,
    barrier as barrier,
    broadcast as broadcast,
)
from ezpz.distributed.devices import (
    TORCH_DTYPES_MAP as TORCH_DTYPES_MAP,
    get_device_properties as get_device_properties,
    get_torch_backend as get_torch_backend,
    get_torch_device as get_torch_device,
    get_torch_device_type as get_torch_device_type,
    seed_everything as seed_everything,
    synchronize as synchronize,
)
from ezpz.distributed.job_info import (
    get_dist_info as get_dist_info,
    print_dist_setup as print_dist_setup,
)
from ezpz.distributed.process_groups import init_device_mesh_safe as init_device_mesh_safe
from ezpz.distributed.setup import cleanup as cleanup, setup_torch as setup_torch
from ezpz.distributed.stop_signals import should_stop as should_stop
from ezpz.distributed.world import (
    get_active_jobid as get_active_jobid,
    get_cpus_per_node as get_cpus_per_node,
    get_gpus_per_node as get_gpus_per_node,
    get_hostname as get_hostname,
    get_local_rank as get_local_rank,
    get_machine as get_machine,
    get_node_index as get_node_index,
    get_nodes_from_hostfile as get_nodes_from_hostfile,
    get_num_nodes as get_num_nodes,
    get_scheduler as get_scheduler,
    get_world_size as get_world_size,
    get_world_size_in_use as get_world_size_in_use,
    get_world_size_total as get_world_size_total,
    query_environment as query_environment,
    write_hostfile_from_list_of_hosts as write_hostfile_from_list_of_hosts,
    write_localhost_to_hostfile as write_localhost_to_hostfile,
)
from ezpz.distributed.wrap.wrappers import (
    wrap_model as wrap_model,
    wrap_model_for_ddp as wrap_model_for_ddp,
    wrap_model_for_fsdp as wrap_model_for_fsdp,
    wrap_model_for_fsdp2 as wrap_model_for_fsdp2,
)
from ezpz.tracker.setup import setup_mlflow as setup_mlflow, setup_wandb as setup_wandb
from ezpz.tracker.wandb_backend import verify_wandb as verify_wandb
from ezpz.utils.timing import timeitlogit as timeitlogit
