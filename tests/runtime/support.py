import numpy as np
import onnx.parser
import onnxruntime

from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel

# One layer of a decoder as exporters write it: positions, a causal mask and a growing cache.
DECODER = """
g (float[b, n, 16] x, float[b, p, 16] past) => (float[b, n, 16] y, float[b, t, 16] present)
<int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, float low = {-1e9}, float none = {0}> {
    present = Concat<axis=1>(past, x)
    before = Shape(past)
    after = Shape(present)
    start = Gather(before, one)
    end = Gather(after, one)
    positions = Range(start, end, one)
    columns = Range(zero, end, one)
    rows = Unsqueeze(positions, last)
    ahead = Greater(columns, rows)
    mask = Where(ahead, low, none)
    keys = Transpose<perm=[0, 2, 1]>(present)
    scores = MatMul(x, keys)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    mixed = MatMul(weights, present)
    count = Cast<to=1>(end)
    y = Div(mixed, count)
}
"""


def parse(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]>\n{text}')


def load(text, device="emulator", optimisation=1, **options):
    compiled = compile_model(parse(text), optimisation=optimisation)
    return LoadedModel(compiled, LoadOptions(device, **options))


def onnxruntime_session(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    # It would take a thread for each physical core, and some of its answers follow their number.
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(source, options)


def run_onnxruntime(model, inputs):
    session = onnxruntime_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)
