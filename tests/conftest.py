import functools
import gc
import os
import sys
from pathlib import Path

import pytest

from tests.ranks import DEVICE, Ranks

os.environ.update(DS_ACCELERATOR=DEVICE, GLOO_SOCKET_IFNAME="lo")
if DEVICE == "cpu":  # before anything imports torch or Triton
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
# DeepSpeed looks for ninja on the PATH, and tests run `accelerate` and `sharded-sf` from it.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# There are more ranks than cores. If gloo's thread may preempt the one whose lock it needs, it spins for a whole time
# slice, and a collective takes five times as long. Every process that the tests start inherits both settings.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["OMP_WAIT_POLICY"] = "passive"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_contract.py")  # the longest first, so both workers end together
    for item in items:
        if "ranks" in item.fixturenames:
            item.add_marker("ranks")


@pytest.fixture(autouse=True)
def small_heap():
    """Accelerate and DeepSpeed often collect garbage, which takes a second if it must walk every imported module."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3)` is the session's pool of three ranks."""
    pools = []

    @functools.cache
    def pool(size):
        pools.append(Ranks(size))
        return pools[-1]

    yield pool
    for started in pools:
        started.stop()
