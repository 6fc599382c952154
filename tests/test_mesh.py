"""Several devices and several processes give one device's answers, and divide the tiles."""

import collections
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]


@pytest.mark.parametrize(("devices", "hosts"), [(3, []), (2, ["hosts"])], ids=["devices", "hosts"])
def test_a_mesh(devices, hosts):
    if hosts and not (shutil.which("unshare") and subprocess.call([*ISOLATED, "true"]) == 0):
        pytest.skip("The processes listen on a network, so they need a namespace of their own.")
    output = subprocess.run(
        [*(ISOLATED if hosts else []), sys.executable, TESTS / "mesh_job.py", *hosts],
        env=os.environ | {"PYTHONPATH": str(TESTS.parent)},
        stdout=subprocess.PIPE,
        text=True,
        timeout=400,
        check=True,
    ).stdout
    owners = collections.defaultdict(set)
    for line in output.splitlines():
        if line.strip().startswith("tile"):
            tile, device = line.strip().split(" on ")
            owners[tile].add(device)
    assert len(set.union(*owners.values())) == devices
    assert all(len(found) == 1 for found in owners.values())


@pytest.mark.parametrize("flag", ["off", "on"])
def test_users_meshes(flag):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "sharding_job.py"]
    subprocess.run(
        [*command, "-k", "off" if flag == "off" else "not off"], cwd=TESTS, timeout=900, check=True
    )
