from ezpz.checkpoint.loading import load_checkpoint as load_checkpoint
from ezpz.checkpoint.loop import steps as steps
from ezpz.checkpoint.saving import save_checkpoint as save_checkpoint
from ezpz.checkpoint_io.background import wait_for_checkpoint as wait_for_checkpoint
from ezpz.distributed.wrap.hugging_face import save_pretrained as save_pretrained
