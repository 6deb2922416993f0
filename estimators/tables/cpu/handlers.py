"""The functions that XLA calls for our CPU kernels, which share their work among its threads.

The kernels work on raw addresses, so that Numba compiles them with no C compiler at hand. Every
operand has 4-byte elements, and the first is a plan of `int32`. No two pieces of a job write to one
place, so the result does not depend on the threads.
"""

import functools
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.ccallback import CFunc

from estimators.data.compiled import cached
from estimators.tables.cpu import ffi, product_kernels, row_kernels
from estimators.tables.cpu.ffi import operand
from estimators.tables.cpu.native import address_of, helper, int_at
from estimators.tables.cpu.platforms import KERNELS
from estimators.tables.cpu.tiles import BLOCK

_GATHER, _SCATTER, _COMBINE, _COMBINE_TRANSPOSED, _PRODUCT, _PRODUCT_TRANSPOSED = range(
    len(KERNELS)
)
_ROWS_FOR_A_THREAD = 2048
_SOURCES = ("ffi", "native", "platforms", "product_kernels", "row_kernels", "tiles", "vectors")

_for_c = cached(
    lambda function: CFunc(function, ((numba.int64,), numba.int64), {}, {"error_model": "numpy"}),
    *(Path(__file__).with_name(f"{name}.py") for name in _SOURCES),
)
"""Makes a function of one address for C to call."""

# Cached code cannot hold an address, so a handler finds its worker by name.
_row_worker, _product_worker = address_of("estimators_rows"), address_of("estimators_products")


@helper
def _divide(frame: int, kind: int) -> tuple[int, int]:
    """Returns the number of a job's pieces, and of the threads that they are worth."""
    parts, rows = operand(frame, 0)[1], operand(frame, 1)[1]
    if kind in (_GATHER, _SCATTER):
        return parts, rows // _ROWS_FOR_A_THREAD
    if kind in (_COMBINE, _COMBINE_TRANSPOSED):
        _, bags, size = operand(frame, 2)
        pieces = -(-rows // row_kernels.EXAMPLES_IN_PIECE) if kind == _COMBINE else parts
        return pieces, (rows * parts + bags * size // 8) // _ROWS_FOR_A_THREAD
    pieces = operand(frame, 3)[2] // (4 * BLOCK) if kind == _PRODUCT else parts
    return pieces, pieces


@functools.cache
def handler_for(products: bool) -> tuple[Any, Any]:
    """Returns the handler and its worker, for the two products or else for the other kernels.

    Each half takes seconds to compile, and most models need only the second. To Numba `products`
    is a constant, so it leaves the other half out.
    """

    def work(job: int) -> int:
        frame, kind, piece = ffi.claim(job, 0)
        while piece >= 0:
            if products:
                if kind == _PRODUCT:
                    product_kernels.forward(frame, piece)
                else:
                    product_kernels.backward(frame, piece)
            elif kind in (_GATHER, _SCATTER):
                row_kernels.move_rows(frame, piece, kind == _GATHER)
            else:
                row_kernels.combine(frame, piece, kind == _COMBINE_TRANSPOSED)
            frame, kind, piece = ffi.claim(job, 1)
        ffi.let_go(job)
        return 0

    def handle(frame: int) -> int:
        if not ffi.answers_handshake(frame):
            kind = int_at(operand(frame, ffi.count_operands(frame) - 1)[0], 0)
            pieces, threads = _divide(frame, kind)
            if products:
                ffi.share_out(frame, _product_worker(), kind, pieces, threads)
            else:
                ffi.share_out(frame, _row_worker(), kind, pieces, threads)
        return 0

    half = "products" if products else "rows"
    for function in (work, handle):  # Numba tells functions apart by name.
        function.__qualname__ = f"{function.__name__}_{half}"
    handler, worker = _for_c(handle), _for_c(work)
    worker.compile()
    llvmlite.binding.add_symbol(f"estimators_{half}", worker.address)
    handler.compile()
    return handler, worker
