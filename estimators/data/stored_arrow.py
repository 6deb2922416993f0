"""Arrow columns as text, for the JSON that is stored with a model."""

import base64

import pyarrow as pa


def to_text(batch: pa.RecordBatch) -> str:
    """Returns a compressed Arrow stream in base64."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return base64.b64encode(sink.getvalue()).decode()


def from_text(text: str) -> pa.RecordBatch:
    return pa.ipc.open_stream(base64.b64decode(text)).read_next_batch()
