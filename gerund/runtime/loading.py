"""Loads a model on one device, or on several: as MPI ranks under `mpiexec`, else as threads."""

import contextlib
import os
import threading
from dataclasses import replace

from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.threads import connect_threads
from gerund.drivers.collectives.transport import Transport
from gerund.errors import Code, GerundError
from gerund.format.model import CompiledModel
from gerund.runtime.api import LoadOptions
from gerund.runtime.assumptions import with_constant_weights
from gerund.runtime.model import LoadedModel
from gerund.runtime.state import Variables
from gerund.wire.devices import parse_devices


def mpi_size() -> int:
    """How many ranks the `mpiexec` has that started this process; 1 if none did."""
    return int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)


def threads_per_rank(local_ranks: int) -> int:
    from gerund.drivers.cpu.cpus import usable_cpus

    return max(1, usable_cpus() // local_ranks)


def load_model(
    compiled: CompiledModel, options: LoadOptions, variables: Variables | None = None
) -> LoadedModel:
    """Under `mpiexec`, every rank must make this call for a list of `cpu` devices."""
    kind, count = parse_devices(options.device)
    compiled = with_constant_weights(compiled)
    if count == 1:
        return LoadedModel(compiled, options, variables)
    variables = variables or Variables()
    if kind == "cpu" and mpi_size() > 1:
        if count != mpi_size():
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"{options.device!r} names {count} devices, but mpiexec started {mpi_size()} ranks",
            )
        from gerund.drivers.collectives.mpi import MpiTransport

        return _load_rank(compiled, options, variables, MpiTransport())
    first, *others = connect_threads(count)
    for transport in others:
        arguments = compiled, options, variables.of_rank(transport.rank), transport
        name = f"gerund rank {transport.rank}"
        threading.Thread(target=_follow, args=arguments, name=name, daemon=True).start()
    return _load_rank(compiled, options, variables, first)


def _follow(
    compiled: CompiledModel, options: LoadOptions, variables: Variables, transport: Transport
) -> None:
    # Rank 0 reports a failed load.
    with (
        contextlib.suppress(GerundError),
        _load_rank(compiled, options, variables, transport) as model,
    ):
        model.follow()


def _load_rank(
    compiled: CompiledModel, options: LoadOptions, variables: Variables, transport: Transport
) -> LoadedModel:
    from gerund.runtime.ranks import RankModel

    threads = options.threads or threads_per_rank(transport.local_size)
    return RankModel(compiled, replace(options, threads=threads), variables, Group(transport))
