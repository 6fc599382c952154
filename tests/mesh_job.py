"""Compares solvers on a mesh with one device. `test_mesh.py` runs it, since it needs its own JAX.

With no argument it simulates three devices. With "hosts" it starts two processes, which meet on the
loopback interface of the network namespace that it is given.
"""

import collections
import fcntl
import socket
import struct
import subprocess
import sys

import jax
from helpers import assert_close, problem

import jaxgp
from jaxgp import kernels, solvers

TILES = collections.defaultdict(set)


class Watched(kernels.Matern32):
    """Records which device computes each large tile."""

    def cross(self, X, Z):
        def record(device, x, z):
            TILES[int(device)].add((float(x), float(z)))

        is_guess = len(X) == len(Z) == 1009 // 16 + 1  # For one variance, made on every device.
        if len(X) * len(Z) > 40**2 and not is_guess:
            try:
                device = jax.lax.axis_index("data")
            except NameError:
                device = -1
            jax.debug.callback(record, device, X[0, 0], Z[0, 0])
        return super().cross(X, Z)


def condition(gp, X, y):
    posterior = jaxgp.posterior(gp, X, y)
    return posterior.log_marginal_likelihood, posterior


def vecchia_agrees(X, y, mesh):
    if jax.process_count() > 1:  # A callback to the host needs a single process.
        return
    gps = [jaxgp.GP(kernels.Matern32(), solver=solvers.Vecchia(8, mesh=m)) for m in (None, mesh)]
    fits = [jaxgp.optimize_hyperparams(gp, X, y) for gp in gps]
    assert_close(*(fit.posterior.predict(X[:9]) for fit in fits), 1e-6)
    gradient = jax.jit(jax.grad(jaxgp.log_marginal_likelihood))
    assert_close(*(gradient(gp, X, y) for gp in gps), 1e-10)
    assert "all-reduce" in gradient.lower(gps[1], X, y).compile().as_text()


def compare():
    X, y = problem(1009)  # A prime
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    for solver in (
        lambda mesh: solvers.Inducing(X[:40], mesh=mesh),
        lambda mesh: solvers.Iterative(rank=40, neighbours=5, tolerance=1e-10, mesh=mesh),
    ):
        found = []
        for gp in (
            jaxgp.GP(kernels.Matern32([1, 2]), 1.0, solver=solver(None)),
            jaxgp.GP(Watched([1, 2]), 1.0, solver=solver(mesh)),
        ):
            TILES.clear()
            gradient, posterior = jax.jit(jax.grad(condition, has_aux=True))(gp, X, y)
            answers = gradient, posterior.log_marginal_likelihood, posterior.predict(X[:1])
            found.append(jax.device_get(answers))
        jax.effects_barrier()
        assert_close(found[1], found[0], 1e-7)
        assert sorted(TILES) == [list(mesh.devices).index(d) for d in jax.local_devices()]
        for device, tiles in TILES.items():
            for x, z in tiles:
                if X[-1, 0] not in (x, z):  # Padding repeats the last row.
                    print("tile", type(gp.solver).__name__, x, z, "on", device)
    vecchia_agrees(X, y, mesh)
    share = posterior.solution.state.preconditioner.features.addressable_shards[0].data
    assert len(share) < 1.1 * len(X) / jax.device_count()


def start_hosts():
    socket.sethostname("localhost")
    with socket.socket() as handle:  # Brings the namespace's loopback interface up.
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
    command = [sys.executable, __file__]
    hosts = [subprocess.Popen([*command, host], stdout=subprocess.PIPE, text=True) for host in "01"]
    try:
        print(*(host.communicate(timeout=300)[0] for host in hosts))
    finally:
        for host in hosts:
            host.kill()
    sys.exit(any(host.returncode for host in hosts))


if __name__ == "__main__":
    if sys.argv[1:] == ["hosts"]:
        start_hosts()
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    if sys.argv[1:]:
        address = "127.0.0.1:7654"
        jax.distributed.initialize(
            address,
            2,
            int(sys.argv[1]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    else:
        jax.config.update("jax_num_cpu_devices", 3)
    compare()
