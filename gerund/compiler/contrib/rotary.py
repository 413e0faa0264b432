"""ONNX Runtime's rotary position embeddings, as ONNX's own."""

from typing import Any

import numpy as np

from gerund.compiler.contrib.body import Body, Expansion


def _settings(body: Body, x: str, cos: str) -> dict[str, Any]:
    settings = body.only("interleaved", "rotary_embedding_dim", "num_heads")
    pairs, rotated = body.fixed_size(cos, 1), settings.get("rotary_embedding_dim")
    body.refuse_if(pairs and rotated and 2 * pairs > rotated, "a table wider than what is rotated")
    if not settings.get("num_heads") and body.rank(x) == 3:
        hidden = body.fixed_size(x, 2)
        body.refuse_if(not (hidden and pairs), "leaving out num_heads where the sizes vary")
        settings["num_heads"] = (hidden or 0) // (2 * (pairs or 1))
    return settings


def _rotary(body: Body, x: str, positions: str, cos: str, sin: str) -> str:
    if body.rank(positions) < 2:
        # One number is the position of the first token.
        steps = body.counting_to(body.op("Shape", x, start=-2, end=-1))
        positions = body.op("Add", body.unsqueezed(steps, 0), body.reshaped(positions))
    return body.op("RotaryEmbedding", x, cos, sin, positions, **_settings(body, x, cos))


def _multimodal_rotary(body: Body, x: str, positions: str, cos: str, sin: str) -> str:
    """Each token has a time, a height and a width, and each pair of features follows one."""
    sections, layout = np.array(body.required("mrope_section")), body.attrs.get("mrope_layout", 0)
    body.refuse_if(layout not in (0, 1), f"mrope_layout {layout}")
    if len(sections) != 3 or sections.min() < 0 or sections.sum() != body.fixed_size(cos, 1):
        raise ValueError(
            f"mrope_section {sections.tolist()} is not three parts of cos_cache's rows"
        )
    pairs = np.arange(sections.sum())
    if layout:
        followed = np.where(pairs // 3 < sections[pairs % 3], pairs % 3, 0)
    else:
        followed = np.repeat(np.arange(3), sections)
    rows = body.op("Gather", body.op("Transpose", positions, perm=[1, 2, 0]), followed, axis=2)

    def picked(table: str) -> str:
        flat = body.op("GatherElements", table, body.reshaped(rows, -1, len(pairs)))
        by_token = body.op("Reshape", flat, body.op("Shape", rows), allowzero=1)
        return body.times(by_token, body.attrs.get("scale", 1.0), table)

    return body.op("RotaryEmbedding", x, picked(cos), picked(sin), **_settings(body, x, cos))


EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("MRotaryEmbedding", _multimodal_rotary),
    ("RotaryEmbedding", _rotary),
)
