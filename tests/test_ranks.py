"""Objects passed between ranks: on real gloo ranks, and on trees too deep to start here."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from operator import add
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from sharded_sf.checkpoint.together import together
from sharded_sf.format.errors import CheckpointError
from sharded_sf.ranks import Ranks, tree


def fail():
    raise KeyError("only rank 0 knows")


def every_collective(ranks=None):
    ranks = ranks or Ranks()
    everyone = list(range(ranks.size))
    assert ranks.broadcast(ranks.rank or b"x" * 100_000) == b"x" * 100_000
    assert ranks.all_reduce(ranks.rank, add) == sum(everyone)
    assert ranks.gather(ranks.rank) == ([] if ranks.rank else everyone)
    assert ranks.deal(lambda: [-rank for rank in everyone]) == -ranks.rank
    assert ranks.on_main(lambda: ranks.rank) == 0
    for collective in ranks.on_main, ranks.deal:
        with pytest.raises(KeyError, match="only rank 0"):
            collective(fail)
    failing = everyone[-2:]
    message = rf"rank {failing[0]} fails \(on rank {failing[0]}, {failing[1]} of"
    with pytest.raises(CheckpointError, match=message), together(ranks):
        if ranks.rank in failing:
            raise CheckpointError(f"rank {ranks.rank} fails")


def on_two_threads_at_once():
    with ThreadPoolExecutor(1) as thread:
        background = thread.submit(every_collective, Ranks().for_background())
        every_collective()
        background.result()


def test_a_background_thread_and_the_main_one_do_not_mix(ranks):
    ranks(3).run(on_two_threads_at_once)


@pytest.mark.parametrize("size", [2, 9, 10, 150])
def test_a_rank_talks_to_a_few_others_however_many_there_are(size):
    links = defaultdict(queue.SimpleQueue, {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)})
    peers = defaultdict(set)

    class OverQueues(Ranks):
        def _send(self, rank, message):
            peers[self.rank].add(rank)
            links[self.rank, rank].put(message)

        def _receive(self, rank):
            return links[rank, self.rank].get(timeout=60)

    with mock.patch.multiple(
        dist, is_initialized=lambda: True, get_world_size=lambda: size, get_rank=mock.DEFAULT
    ) as m:
        m["get_rank"].side_effect = range(size)
        job = [OverQueues() for _ in range(size)]
    with ThreadPoolExecutor(size) as threads:
        list(threads.map(every_collective, job))
    assert max(map(len, peers.values())) <= tree.FAN_OUT + 1


def sockets_for_a_chain():
    """With one child for each rank, a gloo group that connected all pairs would show."""
    with mock.patch.object(tree, "FAN_OUT", 1), mock.patch.object(tree, "_groups", {}):
        before = _connections()
        every_collective()
        dist.barrier()
        count = _connections() - before
        dist.barrier()
    return count


def _connections():
    return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections())


def test_gloo_connects_only_neighbours(ranks):
    assert ranks(4).run(sockets_for_a_chain) == [2, 4, 4, 2]  # for each of two groups
