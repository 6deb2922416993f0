"""Exact search for the largest inner products, in blocks, so that memory stays bounded."""

from typing import NamedTuple

import numpy as np

from estimators.data import Ragged
from estimators.data.compiled import array_kernel, helper

# A block of scores is read while it is still in the processor's cache.
_SCORES_IN_A_BLOCK = 1 << 20
_QUERIES_IN_A_BLOCK = 1024
_RUN = 64


class Picks(NamedTuple):
    """Each query's `[queries, k]` best items, best first. An id of -1 fills a short list."""

    ids: np.ndarray
    scores: np.ndarray


def top_k(queries: np.ndarray, items: np.ndarray, k: int, excluded: Ragged) -> Picks:
    """Returns the `k` items with the largest inner product. Among equals, the earlier one wins.

    Args:
        queries: `float32[queries, width]`.
        items: `float32[items, width]`.
        k: The length of a list.
        excluded: For each query, the items that it must not get, in any order.

    >>> items = np.array([[1], [3], [2]], np.float32)
    >>> top_k(items[:1], items, 3, Ragged(np.array([1]), np.array([0, 1]))).ids.tolist()
    [[2, 0, -1]]
    """
    ids = np.full((len(queries), k), -1, np.int64)
    scores = np.full((len(queries), k), -np.inf, np.float32)
    buffer = np.empty(_SCORES_IN_A_BLOCK, np.float32)
    for first in range(0, len(queries), _QUERIES_IN_A_BLOCK):
        own = slice(first, first + _QUERIES_IN_A_BLOCK)
        some = queries[own]
        lists = excluded[own]
        pairs = np.sort(np.repeat(np.arange(len(some)), lists.lengths) << 32 | lists.values)
        step = _SCORES_IN_A_BLOCK // len(some)
        for start in range(0, len(items), step):
            block = items[start : start + step]
            products = buffer[: len(some) * len(block)].reshape(len(some), len(block))
            np.matmul(some, block.T, out=products)
            _keep_best(products, start, pairs, ids[own], scores[own])
    return Picks(ids, scores)


@array_kernel
def _keep_best(
    products: np.ndarray, start: int, excluded: np.ndarray, ids: np.ndarray, scores: np.ndarray
) -> None:
    """Adds a block to each query's list. `excluded` is sorted, and holds `query << 32 | item`."""
    last = ids.shape[1] - 1
    for query in range(len(products)):
        for first in range(0, products.shape[1], _RUN):
            run = products[query, first : first + _RUN]
            # Nearly every run has nothing better, which this loop finds with vector instructions.
            worst = scores[query, last]
            any_better = False
            for j in range(len(run)):
                any_better |= run[j] > worst
            if not any_better:
                continue
            for j in range(len(run)):
                item = start + first + j
                if run[j] > scores[query, last] and not _holds(excluded, query << 32 | item):
                    place = last
                    while place and scores[query, place - 1] < run[j]:
                        scores[query, place] = scores[query, place - 1]
                        ids[query, place] = ids[query, place - 1]
                        place -= 1
                    scores[query, place] = run[j]
                    ids[query, place] = item


@helper
def _holds(ordered: np.ndarray, value: int) -> bool:
    low = 0
    high = len(ordered)
    while low < high:
        middle = (low + high) // 2
        if ordered[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low < len(ordered) and ordered[low] == value
