"""`caffe2.python.schema`: records, which give a net's inputs and outputs names and types."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.building.records import (
    FIELD_SEPARATOR,
    Field,
    List,
    NewRecord,
    Scalar,
    Struct,
    from_blob_list,
)
from demitasse.caffe2.runtime.workspaces import Workspace

__all__ = [
    "FIELD_SEPARATOR",
    "FeedRecord",
    "FetchRecord",
    "Field",
    "List",
    "Map",
    "NewRecord",
    "Scalar",
    "Struct",
    "Tuple",
    "from_blob_list",
]


def Tuple(*fields: Any) -> Struct:
    return Struct(*((f"field_{number}", field) for number, field in enumerate(fields)))


def Map(
    keys: Any,
    values: Any,
    keys_name: str = "keys",
    values_name: str = "values",
    lengths_blob: Any = None,
) -> List:
    return List(Struct((keys_name, keys), (values_name, values)), lengths_blob)


def FeedRecord(blob_record: Field, arrays: Any, ws: Workspace | None = None) -> None:
    """From a record of arrays, or from a list of them."""
    values = arrays.field_blobs() if isinstance(arrays, Field) else arrays
    fed = from_blob_list(blob_record, values).field_blobs()
    for blob, array in zip(blob_record.field_blobs(), fed, strict=True):
        (ws or Workspace.current).feed_blob(blob, array)


def FetchRecord(blob_record: Field, ws: Workspace | None = None) -> Any:
    """A copy whose leaves hold the blobs' arrays."""
    return blob_record.mapped(lambda leaf: (ws or Workspace.current).fetch_blob(leaf.get()))
