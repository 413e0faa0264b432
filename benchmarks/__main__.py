"""Time Gerund, through a private daemon and with the guard on, beside its peers."""

import argparse
import os

from benchmarks.classical import classical, classical_held_out
from benchmarks.connections import short_connections
from benchmarks.embedding import embedding
from benchmarks.few_bits import few_bits_held_out, four_bit_memory, four_bit_step
from benchmarks.footprint import memory, start_up
from benchmarks.generation import generation
from benchmarks.hidden_values import hidden_values
from benchmarks.latency import bfloat16, held_out, latency, optimized
from benchmarks.loading import first_answer
from benchmarks.page import page_opening, page_overlay
from benchmarks.planted_faults import planted_faults
from benchmarks.processor import processor
from benchmarks.quantized import quantized, quantized_held_out
from benchmarks.ranks import two_ranks
from benchmarks.recurrent import audio, audio_held_out, recurrent, recurrent_held_out
from benchmarks.round_trip import round_trips
from benchmarks.safeguards import drift, verified_loads
from benchmarks.sequences import decoding, new_shapes, speech
from benchmarks.setting import Setting
from benchmarks.shared_steps import shared_steps
from benchmarks.throughput import batching, two_models
from benchmarks.tuning import tuning
from tests.daemon.harness import Daemon

PARTS = (
    latency,
    held_out,
    optimized,
    bfloat16,
    classical,
    classical_held_out,
    recurrent,
    recurrent_held_out,
    audio,
    audio_held_out,
    quantized,
    quantized_held_out,
    new_shapes,
    decoding,
    shared_steps,
    four_bit_step,
    four_bit_memory,
    few_bits_held_out,
    generation,
    speech,
    batching,
    embedding,
    two_models,
    two_ranks,
    first_answer,
    round_trips,
    short_connections,
    start_up,
    memory,
    hidden_values,
    page_opening,
    page_overlay,
    tuning,
    planted_faults,
    verified_loads,
    drift,
)


def main() -> None:
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with Daemon() as daemon:
        for name in arguments.only:
            print(f"\n## {name}\n\n{processor()}\n", flush=True)
            for line in parts[name](Setting(daemon, arguments.threads, arguments.rounds)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
