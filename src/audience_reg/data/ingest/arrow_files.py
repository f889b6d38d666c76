"""Write a finished table as an Arrow file that can be memory-mapped."""

import hashlib
import json
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data.ingest.tables import arrow_batches
from audience_reg.data.schema import arrow_schema


def write_table(db: duckdb.DuckDBPyConnection, query: str, names: list[str], path: Path) -> bytes:
    """Returns a digest of the content. Checkpoints store it, so the same content must always give the same digest."""
    schema = arrow_schema(names)
    # One digest for each column's sizes and one for its bytes, so that batch borders do not matter.
    digests = [(hashlib.sha256(name.encode()), hashlib.sha256()) for name in names]
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in arrow_batches(db, query):
            batch = batch.select(names).cast(schema)
            writer.write_batch(batch)
            for column, (sizes, content) in zip(batch.columns, digests, strict=True):
                if pa.types.is_list(column.type):
                    content.update("".join(map(json.dumps, column.to_pylist())).encode())
                elif column.type == pa.float64():
                    sizes.update(column.fill_null(float("inf")).to_numpy())
                elif column.type == pa.string():
                    lengths = pc.binary_length(column).fill_null(-1).to_numpy()
                    sizes.update(lengths)
                    content.update(memoryview(column.buffers()[2] or b"")[: lengths.clip(0).sum()])
                else:
                    sizes.update(column.cast(pa.int64()).fill_null(-(2**63)).to_numpy())
    return b"".join(digest.digest() for pair in digests for digest in pair)
