from ezpz.output_paths import get_timestamp as get_timestamp
from ezpz.utils.conversion import grab_tensor as grab_tensor
from ezpz.utils.debugging import breakpoint as breakpoint, model_summary as model_summary
from ezpz.utils.deepspeed import get_deepspeed_config_json as get_deepspeed_config_json
from ezpz.utils.formatting import (
    format_compact_summary as format_compact_summary,
    format_pair as format_pair,
    normalize as normalize,
    summarize_dict as summarize_dict,
)
from ezpz.utils.memory import (
    get_max_memory_allocated as get_max_memory_allocated,
    get_max_memory_reserved as get_max_memory_reserved,
    get_memory_metrics as get_memory_metrics,
)
