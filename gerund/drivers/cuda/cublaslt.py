"""Row-major matrix products on cuBLASLt."""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple

from gerund.drivers.cuda.gpu import Handle
from gerund.drivers.cuda.library import WORKSPACE_ALIGNMENT, Library, Unfit, aligned_workspace
from gerund.graph import DType
from gerund.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32

_MOST_WORKSPACE = 32 << 20
# The heuristic may offer an algorithm that the product then refuses, so others stand by.
_MOST_ALGORITHMS = 4


class Lt(IntEnum):
    """Constants, as the headers name them."""

    CUDA_R_32F = 0
    CUDA_R_16F = 2
    CUDA_R_16BF = 14
    CUBLAS_STATUS_ALLOC_FAILED = 3
    CUBLAS_STATUS_NOT_SUPPORTED = 15
    CUBLAS_OP_N = 0
    CUBLAS_OP_T = 1
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUBLASLT_EPILOGUE_BIAS = 4
    CUBLASLT_MATMUL_DESC_TRANSA = 3
    CUBLASLT_MATMUL_DESC_TRANSB = 4
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


_TYPES = MappingProxyType(
    {FLOAT32: Lt.CUDA_R_32F, FLOAT16: Lt.CUDA_R_16F, BFLOAT16: Lt.CUDA_R_16BF}
)


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", ctypes.c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


class CublasLt(Library):
    prefix = "cublasLt"
    status_text = "GetStatusName"
    out_of_memory = frozenset({Lt.CUBLAS_STATUS_ALLOC_FAILED})
    unsupported = range(Lt.CUBLAS_STATUS_NOT_SUPPORTED, Lt.CUBLAS_STATUS_NOT_SUPPORTED + 1)
    prototypes = MappingProxyType({
        "Create": "p", "Destroy": "p", "GetStatusName": "i",
        "MatmulDescCreate": "pii", "MatmulDescSetAttribute": "pipu", "MatmulDescDestroy": "p",
        "MatrixLayoutCreate": "piuul", "MatrixLayoutSetAttribute": "pipu",
        "MatrixLayoutDestroy": "p",
        "MatmulPreferenceCreate": "p", "MatmulPreferenceSetAttribute": "pipu",
        "MatmulPreferenceDestroy": "p",
        "MatmulAlgoGetHeuristic": "pppppppipp", "Matmul": "ppppppppppppppup",
    })  # fmt: skip


class Matrices(NamedTuple):
    """Dense row-major matrices as they are stored, `step` elements apart."""

    dtype: DType
    rows: int
    columns: int
    step: int
    transposed: bool = False


class Multiplication:
    """`result = left @ right (+ bias)` for `count` matrices, summed in float32.

    cuBLASLt is column-major, so it sees each matrix transposed and is given right before left.
    """

    def __init__(
        self,
        library: CublasLt,
        matrices: tuple[Matrices, Matrices, Matrices],
        count: int,
        alignment: int,
        *,
        bias: bool,
        tf32: bool,
    ) -> None:
        self._library = library
        left, right, result = matrices
        is_fast = tf32 and left.dtype == FLOAT32
        compute = Lt.CUBLAS_COMPUTE_32F_FAST_TF32 if is_fast else Lt.CUBLAS_COMPUTE_32F
        self._operation = library.descriptor(self, "MatmulDescCreate", compute, Lt.CUDA_R_32F)
        for attribute, factor in (
            (Lt.CUBLASLT_MATMUL_DESC_TRANSA, right),
            (Lt.CUBLASLT_MATMUL_DESC_TRANSB, left),
        ):
            self._ask(attribute, c_int(Lt.CUBLAS_OP_T if factor.transposed else Lt.CUBLAS_OP_N))
        if bias:
            self._ask(Lt.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(Lt.CUBLASLT_EPILOGUE_BIAS))
            # The heuristic reads only this pointer's alignment.
            self._ask(Lt.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(alignment))
        self._layouts = [self._layout(each, count) for each in (right, left, result)]
        offers, found = (HeuristicResult * _MOST_ALGORITHMS)(), c_int()
        library.call(
            "MatmulAlgoGetHeuristic", library.handle, self._operation, *self._layouts,
            self._layouts[2], self._preference(alignment), len(offers), offers, byref(found),
        )  # fmt: skip
        self._choices = [offer for offer in offers[: found.value] if not offer.state]
        if not self._choices:
            raise Unfit("cuBLASLt has no algorithm for this product")
        largest: int = max(choice.workspaceSize for choice in self._choices)
        self.workspace_bytes = largest + WORKSPACE_ALIGNMENT

    def enqueue(
        self, stream: Handle, workspace: int, left: int, right: int, result: int, bias: int = 0
    ) -> None:
        if bias:
            self._ask(Lt.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias))
        a, b, d = self._layouts
        while True:
            choice = self._choices[0]
            try:
                return self._library.call(
                    "Matmul", self._library.handle, self._operation, byref(c_float(1)), right, a,
                    left, b, byref(c_float(0)), result, d, result, d, byref(choice.algo),
                    aligned_workspace(workspace), choice.workspaceSize, int(stream),
                )  # fmt: skip
            except Unfit:
                if len(self._choices) == 1:
                    raise
                # For good, so that every later run sums in the same order.
                del self._choices[0]

    def _layout(self, matrices: Matrices, count: int) -> c_void_p:
        sizes = matrices.columns, matrices.rows, matrices.columns
        layout = self._library.descriptor(
            self, "MatrixLayoutCreate", _TYPES[matrices.dtype], *sizes
        )
        if count > 1:
            self._set("MatrixLayout", layout, Lt.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int(count))
            offset = Lt.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
            self._set("MatrixLayout", layout, offset, c_int64(matrices.step))
        return layout

    def _preference(self, alignment: int) -> c_void_p:
        preference = self._library.descriptor(self, "MatmulPreferenceCreate")
        # The other schemes round partial sums to the result's type.
        in_float32 = c_uint32(Lt.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
        for attribute, value in (
            (Lt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(_MOST_WORKSPACE)),
            (Lt.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_float32),
            (Lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, c_uint32(alignment)),
            (Lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, c_uint32(alignment)),
            (Lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c_uint32(alignment)),
            (Lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c_uint32(alignment)),
        ):
            self._set("MatmulPreference", preference, attribute, value)
        return preference

    def _ask(self, attribute: Lt, value: Any) -> None:
        self._set("MatmulDesc", self._operation, attribute, value)

    def _set(self, kind: str, descriptor: c_void_p, attribute: Lt, value: Any) -> None:
        size = ctypes.sizeof(value)
        self._library.call(f"{kind}SetAttribute", descriptor, attribute, byref(value), size)
