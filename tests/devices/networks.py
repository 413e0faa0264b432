"""Small networks with uneven sizes, as ONNX text with seeded weights."""

import numpy as np
import onnx

from tests.runtime.support import floats, parse


def with_weights(text, **shapes):
    model = parse(text)
    for index, (name, shape) in enumerate(shapes.items()):
        array = np.random.default_rng(index).standard_normal(shape).astype(np.float32) / 3
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


# Five heads, so that no small number of ranks divides them.
ENCODER = with_weights(
    """g (int64[batch,length] ids) => (float[batch,length,20] y)
         <int64[4] heads = {0,0,5,4}, int64[3] merged = {0,0,20}> {
      [embed] x = Gather(table, ids)
      [query] q0 = MatMul(x, wq)
      q1 = Add(q0, bias)
      q2 = Reshape(q1, heads)
      q = Transpose<perm=[0,2,1,3]>(q2)
      k0 = MatMul(x, wk)
      k1 = Reshape(k0, heads)
      k = Transpose<perm=[0,2,3,1]>(k1)
      v = Transpose<perm=[0,2,1,3]>(k1)
      scores = MatMul(q, k)
      [softmax] p = Softmax(scores)
      a0 = MatMul(p, v)
      a1 = Transpose<perm=[0,2,1,3]>(a0)
      a = Reshape(a1, merged)
      [project] o = MatMul(a, wo)
      r = Add(o, x)
      y = LayerNormalization(r, gain, bias)
    }""",
    **dict.fromkeys(["wq", "wk", "wo"], (20, 20)),
    table=(50, 20),
    bias=(20,),
    gain=(20,),
)

CONVOLUTIONS = with_weights(
    """g (float[batch,3,29,10] x) => (float[batch,7] y, float[batch,6,4,3] image) {
      a = Conv<pads=[3,3,3,3], strides=[2,2]>(x, w1, b1)
      b = Relu(a)
      c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,1]>(b)
      d = Conv<pads=[4,1,4,1], dilations=[4,1]>(c, w2)
      e = Add(d, c)
      f = Conv<auto_pad="SAME_LOWER", strides=[2,2], group=3>(e, w3)
      image = AveragePool<kernel_shape=[3,1], pads=[1,0,1,0]>(f)
      g = GlobalAveragePool(image)
      h = Flatten(g)
      i = Gemm<transB=1>(h, w4, b4)
      j = Tanh(i)
      y = Gemm<beta=2.0>(j, w5, b5)
    }""",
    w1=(6, 3, 7, 7), b1=(6,), w2=(6, 6, 3, 3), w3=(6, 2, 3, 3),
    w4=(9, 6), b4=(9,), w5=(9, 7), b5=(7,),
)  # fmt: skip


def tokens(batch, length=6):
    return {"ids": np.random.default_rng(batch).integers(0, 50, (batch, length))}


def images(batch):
    return {"x": floats(batch, 3, 29, 10)}
