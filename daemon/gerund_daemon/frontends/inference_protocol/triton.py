"""Triton's extensions for a model's configuration and statistics, which its tools begin with."""

from gerund.wire.codec import Fields
from gerund_daemon.frontends.inference_protocol.metadata import PLATFORM, tensor_metadata
from gerund_daemon.frontends.inference_protocol.requests import VERSION
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.serving.counters import Counters

_NUMBERS = ("BOOL", "BF16", "FP16", "FP32", "FP64")
_INTEGERS = tuple(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))


async def model_config(manager: ModelManager, name: str) -> Fields:
    model = await manager.ready_info(name)
    batched = model.options.max_batch > 1
    config: Fields = {
        "name": model.name,
        "platform": PLATFORM,
        "backend": "gerund",
        # Above 0, it also says that every tensor has a first axis which `dims` leaves out.
        "max_batch_size": min(model.options.max_batch, 2**31 - 1) if batched else 0,
        "input": [_tensor(spec, batched) | {"optional": spec["optional"]} for spec in model.inputs],
        "output": [_tensor(spec, batched) for spec in model.outputs],
    }
    if batched:
        microseconds = round(model.options.max_batch_delay * 1e6)
        config["dynamic_batching"] = {"max_queue_delay_microseconds": microseconds}
    return config


def _tensor(spec: Fields, batched: bool) -> Fields:
    tensor = tensor_metadata(spec)
    datatype = tensor["datatype"]
    if datatype not in (*_NUMBERS, *_INTEGERS):
        datatype = "STRING" if datatype == "BYTES" else "INVALID"
    return {
        "name": tensor["name"],
        "data_type": f"TYPE_{datatype}",
        "dims": tensor["shape"][1:] if batched else tensor["shape"],
        "is_shape_tensor": False,
    }


def statistics(manager: ModelManager, name: str) -> Fields:
    """Of one model, or with no name of all that are loaded."""
    counters = {name: manager.deployment(name).counters} if name else manager.counters()
    return {"model_stats": [_model_statistics(*entry) for entry in counters.items()]}


def _model_statistics(name: str, counters: Counters) -> Fields:
    succeeded, failed = counters.succeeded, counters.failed
    return {
        "name": name,
        "version": VERSION,
        "last_inference": int(counters.last_inference * 1000),
        "inference_count": counters.inferences,
        "execution_count": sum(runs.count for runs in counters.executions.values()),
        "inference_stats": {
            "success": _duration(succeeded.count, succeeded.seconds),
            "fail": _duration(failed.count, failed.seconds),
            "queue": _duration(succeeded.count, counters.queue_seconds.total),
            **_compute(succeeded.count, counters.compute_seconds.total),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "batch_stats": [
            {"batch_size": size, **_compute(runs.count, runs.seconds)}
            for size, runs in sorted(counters.executions.items())
        ],
    }


def _compute(count: int, seconds: float) -> Fields:
    """A worker's time is measured whole, so none is put down to its inputs or outputs."""
    return {
        "compute_input": _duration(count, 0),
        "compute_infer": _duration(count, seconds),
        "compute_output": _duration(count, 0),
    }


def _duration(count: int, seconds: float) -> Fields:
    return {"count": count, "ns": round(seconds * 1e9)}
