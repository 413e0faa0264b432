"""Write SmolLM2-135M-Instruct as an ONNX folder with eight-bit weights, for the demo.

The graph has the form that onnxruntime-genai's builder gives a Llama. That builder is the tool for
other models, but it needs PyTorch, which would make the demo a download of gigabytes.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy the checkpoint's bfloat16)
import numpy as np
import onnx
from huggingface_hub import snapshot_download
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
BLOCK = 32
ORT = "com.microsoft"


def export(folder: Path) -> None:
    """The folder appears whole or not at all."""
    source = Path(snapshot_download(REPOSITORY, allow_patterns=[*SETTINGS, "model.safetensors"]))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (written := Path(scratch, folder.name)).mkdir()
        with safe_open(source / "model.safetensors", "numpy") as checkpoint:
            model = Llama(json.loads((source / "config.json").read_bytes()), checkpoint).model()
        onnx.save(model, written / "model.onnx")
        for name in SETTINGS:
            shutil.copyfile(source / name, written / name)
        written.rename(folder)


class Llama:
    def __init__(self, config: dict, checkpoint: safe_open) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.graph = onnx.GraphProto(name="llama")

    def model(self) -> onnx.ModelProto:
        declare, graph = helper.make_tensor_value_info, self.graph
        graph.input.append(declare("input_ids", TensorProto.INT64, ["batch", "new"]))
        graph.input.append(declare("attention_mask", TensorProto.INT64, ["batch", "total"]))
        graph.output.append(declare("logits", TensorProto.FLOAT, ["batch", "new", "words"]))
        table = self.weight("model.embed_tokens")
        halves = self.constant("table", table.astype(np.float16))
        rows = self.node("model.embed_tokens", "Gather", halves, "input_ids")
        x = self.node("model.embed_tokens", "Cast", rows, to=TensorProto.FLOAT)
        positions = self.positions()
        for layer in range(self.config["num_hidden_layers"]):
            x = self.mlp(layer, self.attention(layer, x, positions))
        self.linear("lm_head", self.norm("model.norm", x), table)
        graph.node[-1].output[0] = "logits"
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(ORT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def positions(self) -> list[str]:
        """Each row's last position, the longest row's length, and the rotary tables."""
        one, axes = self.constant("one", np.array(1)), self.constant("axes", np.array([1]))
        lengths = self.node("lengths", "ReduceSum", "attention_mask", axes, keepdims=0)
        last = self.node("last", "Sub", lengths, one)
        total = self.node("total", "Gather", self.node("total", "Shape", "attention_mask"), one)
        speeds = self.config["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), speeds)
        return [
            self.node("last", "Cast", last, to=TensorProto.INT32),
            self.node("total", "Cast", total, to=TensorProto.INT32),
            self.constant("cos", np.cos(angles).astype(np.float32)),
            self.constant("sin", np.sin(angles).astype(np.float32)),
        ]

    def attention(self, layer: int, x: str, positions: list[str]) -> str:
        module, shared = f"model.layers.{layer}.self_attn", self.config["num_key_value_heads"]
        joined = np.concatenate([self.weight(f"{module}.{part}_proj") for part in "qkv"])
        normed = self.norm(f"model.layers.{layer}.input_layernorm", x)
        qkv = self.linear(f"{module}.qkv_proj", normed, joined)
        pasts = self.caches(self.graph.input, f"past_key_values.{layer}", "past")
        mixed = self.node(
            *(module, "GroupQueryAttention", qkv, "", "", *pasts, *positions),
            domain=ORT,
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=shared,
            do_rotary=1,
        )
        self.graph.node[-1].output.extend(
            self.caches(self.graph.output, f"present.{layer}", "total")
        )
        return self.node(module, "Add", x, self.linear(f"{module}.o_proj", mixed))

    def caches(self, declared: list, prefix: str, length: str) -> list[str]:
        names = [f"{prefix}.key", f"{prefix}.value"]
        shape = ["batch", self.config["num_key_value_heads"], length, self.head_size]
        declared.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in names)
        return names

    def mlp(self, layer: int, x: str) -> str:
        block, module = f"model.layers.{layer}", f"model.layers.{layer}.mlp"
        normed = self.norm(f"{block}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{module}.{part}_proj", normed) for part in ("gate", "up"))
        opened = self.node(f"{module}.act_fn", "Mul", gate, self.node(module, "Sigmoid", gate))
        down = self.linear(f"{module}.down_proj", self.node(module, "Mul", opened, up))
        return self.node(block, "Add", x, down)

    def norm(self, module: str, x: str) -> str:
        scale = self.constant(f"{module}.weight", self.weight(module))
        return self.node(module, "RMSNormalization", x, scale, epsilon=self.config["rms_norm_eps"])

    def linear(self, module: str, x: str, weight: np.ndarray | None = None) -> str:
        """Each block of weights is a scale times bytes that are centred on 128."""
        weight = self.weight(module) if weight is None else weight
        blocks = weight.reshape(len(weight), -1, BLOCK)
        scales = np.maximum(np.abs(blocks).max(-1), 1e-12) / 127
        stored = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
        return self.node(
            *(module, "MatMulNBits", x),
            *(self.constant(f"{module}.weight", stored), self.constant(f"{module}.scales", scales)),
            domain=ORT,
            N=weight.shape[0],
            K=weight.shape[1],
            bits=8,
            block_size=BLOCK,
        )

    def weight(self, module: str) -> np.ndarray:
        return self.checkpoint.get_tensor(f"{module}.weight").astype(np.float32)

    def constant(self, name: str, array: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def node(self, module: str, op_type: str, *inputs: str, **attributes: object) -> str:
        """Named as PyTorch's exporter would, as in `/model/layers.3/mlp/Mul`."""
        name = f"/{module.replace('.', '/').replace('layers/', 'layers.')}/{op_type}"
        output = f"{name}_output_0"
        self.graph.node.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output


if __name__ == "__main__":
    export(Path(sys.argv[1]))
