"""The functions that XLA calls for our CPU kernels, which share their work among its threads.

The kernels work on raw addresses, so that Numba compiles them with no C compiler at hand. Every
operand has 4-byte elements, and the first is an `int32` table that says what to do. No two
pieces of a job write to one place, so the result does not depend on the threads.
"""

import functools
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.ccallback import CFunc

from estimators.data.compiled import cached
from estimators.tables.cpu import ffi, product_kernels, row_kernels
from estimators.tables.cpu.constants import BLOCK, KERNELS
from estimators.tables.cpu.ffi import operand
from estimators.tables.cpu.native import address_of, helper, int_at

_GATHER, _SCATTER, _COMBINE, _COMBINE_TRANSPOSED, _PRODUCT, _PRODUCT_TRANSPOSED = range(
    len(KERNELS)
)
_ROWS_FOR_A_THREAD = 2048

_c_callback = cached(
    lambda function: CFunc(function, ((numba.int64,), numba.int64), {}, {"error_model": "numpy"}),
    *sorted(Path(__file__).parent.glob("*.py")),
)
"""Compiles a function of one address, for C to call."""

# Cached code cannot hold an address, so a handler finds its worker by name.
_row_worker, _product_worker = address_of("estimators_rows"), address_of("estimators_products")


@helper
def _split_job(frame: int, kind: int) -> tuple[int, int]:
    """Returns how many pieces a job has, and the most threads that would speed it up."""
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
        ffi.drop_reference(job)
        return 0

    def handle(frame: int) -> int:
        if not ffi.report_version(frame):
            kind = int_at(operand(frame, ffi.count_operands(frame) - 1)[0], 0)
            pieces, threads = _split_job(frame, kind)
            if products:
                ffi.run_in_parallel(frame, _product_worker(), kind, pieces, threads)
            else:
                ffi.run_in_parallel(frame, _row_worker(), kind, pieces, threads)
        return 0

    half = "products" if products else "rows"
    for function in (work, handle):  # Numba tells functions apart by name.
        function.__qualname__ = f"{function.__name__}_{half}"
    handler, worker = _c_callback(handle), _c_callback(work)
    worker.compile()
    llvmlite.binding.add_symbol(f"estimators_{half}", worker.address)
    handler.compile()
    return handler, worker
