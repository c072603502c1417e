"""Saves a checkpoint as any number of ranks would, in one process.

Each rank runs the real planning and index code. Its messages are pickled, and are merged along the
real tree. Only the sockets and the DTensors are missing, and the values unless they are given.
"""

import collections
import contextlib
import functools
import os
import pickle
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from ezpz.checkpoint.planning import RankPlanner, SaveSummary
from ezpz.checkpoint_io import folders
from ezpz.checkpoint_io.checksums import BLOCK_BYTES
from ezpz.checkpoint_io.data_files import write_data_file
from ezpz.checkpoint_io.index import DATA_FILE_NAME, CheckpointIndex, FileTable, WrittenFiles
from ezpz.checkpoint_io.shards import LocalShard, MeshPlace, RankList, locate_shard, replica_ranks
from ezpz.checkpoint_io.tensors import tensor_digest
from ezpz.checkpoint_io.tiling import Tiling
from ezpz.checkpoint_io.torch_index import pickle_torch_index
from ezpz.distributed.tcp_tree import tree_neighbours


def shards_of(rank, mesh, tensors):
    """`tensors` has each name's shape and `Cuts`, which are None for a plain tensor."""
    place = MeshPlace(mesh.shape, tuple(np.argwhere(mesh == rank)[0].tolist()))
    ranks = functools.cache(lambda cutting: replica_ranks(mesh, place, cutting))

    @functools.cache
    def shard(shape, cuts):
        if cuts is None:
            tiling = Tiling.whole(shape)
            return LocalShard(torch.float32, tiling, RankList.of(rank), tiling.box(0), True)
        tiling, box, cutting = locate_shard(shape, place, cuts)
        return LocalShard(torch.float32, tiling, ranks(cutting), box, False)

    return {name: shard(*layout) for name, layout in tensors.items()}


@functools.cache
def _stored_size(shape, dtype=torch.float32):
    """Return the length and the values' offset that the real writer gives a tensor."""
    with tempfile.NamedTemporaryFile() as file:
        written = write_data_file(Path(file.name), [[(0, torch.zeros(shape, dtype=dtype))]])
    (table,) = CheckpointIndex.build([], [], written).tables
    return table.lengths[0], table.value_offsets[0]


class SimulatedSave:
    """A save by the ranks of `mesh`, an array, with each rank's CPU time and the longest message.

    `values(rank, name)` gives a whole tensor. Without it the replicas are equal, and the data files
    are sparse ones of the right sizes.
    """

    def __init__(self, folder, mesh, tensors, values=None):
        self._folder, self._mesh, self._tensors, self._values = folder, mesh, tensors, values
        self.seconds, self.longest_message = collections.Counter(), 0
        folder.mkdir(parents=True)
        summary = self._reduce(0, self._summarise, SaveSummary.merge)
        with self._timed(0):
            first = self._planner(0)
            self.plan = first.decide(summary)
        self._plan_message = self._send(0, self.plan)
        self._sums = set()
        if self.plan.differing:
            sums = lambda rank: self._planner(rank).written_sums(self.plan)  # noqa: E731
            self._sums = self._reduce(0, sums, set.union)
        written = self._reduce(0, self._write, WrittenFiles.merge)
        with self._timed(0):
            index = CheckpointIndex.build(first.indexed_tensors, first.rank_lists, written)
            record = {"step": 1, "world_size": mesh.size, "parts": ["model"], "stages": None}
            record["per_rank"] = self.plan.per_rank
            folders.mark_checkpoint_complete(
                folder, record, pickle_torch_index(index), index.encode()
            )

    @contextlib.contextmanager
    def _timed(self, rank):
        started = time.process_time()
        yield
        self.seconds[rank] += time.process_time() - started

    def _send(self, rank, value):
        with self._timed(rank):
            message = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.longest_message = max(self.longest_message, len(message))
        return message

    def _reduce(self, rank, action, merge):
        children = tree_neighbours(rank, self._mesh.size)[1]
        messages = [self._send(child, self._reduce(child, action, merge)) for child in children]
        with self._timed(rank):
            return functools.reduce(merge, map(pickle.loads, messages), action(rank))

    def _local(self, rank, name, shard):
        return self._values(rank, name)[tuple(slice(rows.start, rows.stop) for rows in shard.box)]

    def _planner(self, rank):
        shards = shards_of(rank, self._mesh, self._tensors)
        digests = {
            name: tensor_digest(self._local(rank, name, shard)) if self._values else b"equal"
            for name, shard in shards.items()
        }
        return RankPlanner(rank, self._mesh.size, shards, digests)

    def _summarise(self, rank):
        return self._planner(rank).summarise((), {("model", 0): b"equal"}, [])

    def _write(self, rank):
        plan, shards = pickle.loads(self._plan_message), shards_of(rank, self._mesh, self._tensors)
        planner, path = self._planner(rank), self._folder / DATA_FILE_NAME.format(rank)
        shared = planner.shared_to_write(plan)
        if self._values:
            local = lambda name: self._local(rank, name, shards[name])  # noqa: E731
            own = {name: local(name) for name in planner.own_to_write(plan, self._sums)}
            tables = (
                [(number, local(name)) for name, number in shared.items()],
                [((f".{name}", "float32", tuple(x.shape)), x) for name, x in own.items()],
            )
            return write_data_file(path, tables)
        sizes = [_stored_size(tuple(map(len, shards[name].box))) for name in shared]
        # A rank's entry has its random state, whose pickle varies in length.
        entry = 15_000 + random.Random(rank).randrange(300)
        tables = (
            FileTable(list(shared.values()), [size for size, _ in sizes], [at for _, at in sizes]),
            FileTable([], [], []),
            FileTable([("", "uint8", [entry])], *zip(_stored_size(entry, torch.uint8))),
        )
        end = sum(sum(table.lengths) for table in tables)
        size = end + 8 * -(-end // BLOCK_BYTES)
        with path.open("wb") as file:
            file.truncate(size)
        return WrittenFiles.of_one(size, {"offset": end, "hash": os.urandom(8).hex()}, tables)
