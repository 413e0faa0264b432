"""Loads a `.gem` with what an earlier load of it decoded, lowered and packed."""

import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pickle import PicklingError

import numpy as np

from gerund.cache import ENGINE_DIGEST, digest, models_cache
from gerund.format.gem import opened_gem
from gerund.runtime.api import LoadOptions
from gerund.runtime.loading import load_model
from gerund.runtime.model import LoadedModel
from gerund.runtime.preparation import Preparation
from gerund.runtime.snapshots import restore_snapshot, take_snapshot
from gerund.wire.devices import parse_devices


def load_gem(path: str | os.PathLike[str], options: LoadOptions) -> LoadedModel:
    """Raises `OSError` if the file cannot be read. Only loads on one `cpu` are cached."""
    if parse_devices(options.device) != ("cpu", 1):
        with opened_gem(path) as gem:
            compiled = gem.decode()
        return load_model(compiled, options)
    cache = models_cache()
    with ExitStack() as on_failure:
        # The load goes on while the file is checked, and nothing is kept unless that passes.
        with opened_gem(path) as gem:
            key = digest("loaded", gem.checksum, _circumstances(options))
            if (entry := cache.get(key)) is None:
                compiled, preparation = gem.decode(), Preparation()
            else:
                compiled, preparation = restore_snapshot(entry, gem.content)
            model = load_model(compiled, replace(options, preparation=preparation))
            on_failure.enter_context(model)
        if entry is None:
            # What an operator keeps on a node may be beyond pickle, which raises any of these.
            with suppress(PicklingError, TypeError, AttributeError):
                cache.put(key, *take_snapshot((model.compiled, preparation), gem.content))
        on_failure.pop_all()
    return model


def _circumstances(options: LoadOptions) -> str:
    """All but the model that decides what lowering and packing make."""
    from gerund.drivers.cpu.cpus import usable_cpus
    from gerund.drivers.cpu.machine import Machine

    settings = replace(options, threads=options.threads or usable_cpus(), memory_limit=None)
    return repr((ENGINE_DIGEST, sys.version, np.__version__, Machine.host(), settings))
