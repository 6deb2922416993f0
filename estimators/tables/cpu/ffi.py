"""XLA's foreign function interface (`c_api.h`, version 0.3), as a Numba handler sees it."""

from estimators.tables.cpu.native import (
    address_of,
    allocate,
    call,
    fetch_add,
    helper,
    int_at,
    release,
    set_word,
    word_at,
)

_MINOR_VERSION = 3
_yield = address_of("sched_yield")

# Offsets, in 8-byte words: in a call frame, in XLA's table of functions, and in a job of ours.
_EXTENSION, _API, _CONTEXT, _OPERANDS, _RESULTS = 1, 2, 3, 9, 14
_DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = 8, 17, 18
_FRAME, _KIND, _PIECES, _CLAIMED, _DONE, _REFERENCES, _SCRATCH = range(7)


@helper
def report_version(frame: int) -> bool:
    """Says whether this call only asks which version the handler follows, and if so answers."""
    extension = word_at(frame, _EXTENSION)
    if extension == 0 or int_at(extension, 2) != 1:
        return False
    for index, word in enumerate((24, 0, _MINOR_VERSION << 32)):
        set_word(word_at(extension, 3), 1 + index, word)
    return True


@helper
def _describe(buffer: int) -> tuple[int, int, int]:
    dimensions, size = word_at(buffer, 5), 4
    for axis in range(1, word_at(buffer, 4)):
        size *= word_at(dimensions, axis)
    return word_at(buffer, 3), word_at(dimensions, 0), size


@helper
def operand(frame: int, index: int) -> tuple[int, int, int]:
    """Returns an operand's address, its number of rows, and the bytes in a row."""
    return _describe(word_at(word_at(frame, _OPERANDS), index))


@helper
def count_operands(frame: int) -> int:
    return word_at(frame, _OPERANDS - 2)


@helper
def result(frame: int, index: int) -> tuple[int, int, int]:
    return _describe(word_at(word_at(frame, _RESULTS), index))


@helper
def _call_xla(frame: int, function: int, scratch: int, size: int, first: int, second: int) -> bool:
    """Calls a function whose arguments are the context and up to two words."""
    api = word_at(frame, _API)
    for index, word in enumerate((size, 0, word_at(frame, _CONTEXT), first, second)):
        set_word(scratch, index, word)
    error = call(word_at(api, function), scratch)
    if error:
        for index, word in enumerate((24, 0, error)):
            set_word(scratch, index, word)
        call(word_at(api, _DESTROY_ERROR), scratch)
    return error == 0


@helper
def run_in_parallel(frame: int, worker: int, kind: int, pieces: int, most_threads: int) -> None:
    """Has the C function `worker` do a job's pieces, on this thread and on XLA's idle ones.

    A thread that comes late finds nothing to claim. It must not read the frame, which is gone by
    then, so the job lives on the heap until its last reference is dropped.
    """
    job, _ = allocate(8 * (_SCRATCH + 6))
    for index, word in enumerate((frame, kind, pieces, 0, 0, 2)):
        set_word(job, index, word)
    scratch = job + 8 * _SCRATCH
    if most_threads > 1 and _call_xla(frame, _COUNT_THREADS, scratch, 32, scratch + 40, 0):
        for _ in range(min(word_at(scratch, 5), most_threads, pieces) - 1):
            fetch_add(job, _REFERENCES, 1)
            if not _call_xla(frame, _SCHEDULE, scratch, 40, worker, job):
                drop_reference(job)
    call(worker, job)
    while fetch_add(job, _DONE, 0) < pieces:
        call(_yield(), 0)
    drop_reference(job)


@helper
def claim(job: int, finished: int) -> tuple[int, int, int]:
    """Counts `finished` pieces, and returns the frame, the kind and the next piece, or -1."""
    fetch_add(job, _DONE, finished)
    piece = fetch_add(job, _CLAIMED, 1)
    return word_at(job, _FRAME), word_at(job, _KIND), piece if piece < word_at(job, _PIECES) else -1


@helper
def drop_reference(job: int) -> None:
    if fetch_add(job, _REFERENCES, -1) == 1:
        release(job)
