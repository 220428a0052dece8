import os
import subprocess
import sys
import zlib

import pytest

from ferry_ep.bench import mps
from ranks import HAS_GPU, NEEDS_GPU, Pool

# On a GPU, transformers would download kernels.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[None, "tcp", "shm"], ids=["node", "tcp", "shm"])
def provider(request):
    """What joins the nodes of a test. With None, its ranks are one node."""
    return request.param


def pytest_collection_modifyitems(config, items):
    """On CPU, most tests take only one of the two networks, which their name decides."""
    if os.environ.get("FERRY_TEST_BOTH_NETWORKS"):
        return

    def is_left_out(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        if item.path.stem == "test_network" or parameters.get("device") != "cpu":
            return False
        other = ("tcp", "shm")[zlib.crc32(item.originalname.encode()) % 2]
        twin = item.name.replace(other, "shm" if other == "tcp" else "tcp")
        return parameters.get("provider") == other and (item.path, twin) in names

    names = {(item.path, item.name) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


class Pools:
    """Keeps the ranks of a test for the next, since starting them takes longer than most tests."""

    def __init__(self, folders, environment):
        self.folders, self.environment, self.idle = folders, environment, {}

    def take(self, size, device, fresh):
        kept = None if fresh else self.idle.pop((size, device), None)
        return kept or Pool(size, device, self.folders.mktemp("ranks"), self.environment)

    def give_back(self, pool, size, device, reuse):
        if reuse:
            self.idle[size, device] = pool
        else:
            pool.close()


@pytest.fixture(scope="session")
def gpu_environment():
    with mps.private_daemon(HAS_GPU) as environment:
        yield environment


@pytest.fixture(scope="session")
def pools(tmp_path_factory, gpu_environment):
    pools = Pools(tmp_path_factory, gpu_environment)
    yield pools
    for pool in pools.idle.values():
        pool.close()


@pytest.fixture
def python(gpu_environment):
    def run(*arguments, launcher=()):
        environment = os.environ | gpu_environment | {"GLOO_SOCKET_IFNAME": "lo"}
        command = [*launcher, sys.executable, *arguments]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=200, check=False
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
