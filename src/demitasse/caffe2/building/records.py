"""Records: trees of named fields, whose leaves are blobs or arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from demitasse.caffe2.building.references import BlobReference, require
from demitasse.errors import BadType

FIELD_SEPARATOR = ":"


class Field:
    def _leaves(self) -> Iterator[tuple[tuple[str, ...], Scalar]]:
        raise NotImplementedError

    def mapped(self, function: Callable[[Scalar], Any]) -> Any:
        """A copy, in which each leaf holds what the function gives for it."""
        raise NotImplementedError

    def field_names(self) -> list[str]:
        return [FIELD_SEPARATOR.join(path) for path, _ in self._leaves()]

    def all_scalars(self) -> list[Scalar]:
        return [leaf for _, leaf in self._leaves()]

    def field_types(self) -> list[Any]:
        return [leaf.dtype for leaf in self.all_scalars()]

    def field_blobs(self) -> list[Any]:
        return [leaf.get() for leaf in self.all_scalars()]

    def has_blobs(self) -> bool:
        return all(leaf._blob is not None for leaf in self.all_scalars())

    def clone(self, keep_blobs: bool = True) -> Any:
        return self.mapped(lambda leaf: leaf._blob if keep_blobs else None)

    def clone_schema(self) -> Any:
        return self.clone(keep_blobs=False)

    def __eq__(self, other: object) -> bool:
        """Whatever their leaves hold."""
        if not isinstance(other, Field):
            return NotImplemented
        return (self.field_names(), self.field_types()) == (
            other.field_names(),
            other.field_types(),
        )

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        leaves = [f"{':'.join(path)!r}: {x.dtype} {x._blob!r}" for path, x in self._leaves()]
        return f"{type(self).__name__}({', '.join(leaves)})"


class Scalar(Field):
    """A leaf. Its dtype may have a shape, which is that of one item of a batch."""

    def __init__(self, dtype: Any = None, blob: Any = None, metadata: Any = None) -> None:
        self.dtype: Any = np.dtype(np.void if dtype is None else dtype)
        self.metadata = metadata
        self.set_value(blob)

    def _leaves(self) -> Iterator[tuple[tuple[str, ...], Scalar]]:
        yield (), self

    def mapped(self, function: Callable[[Scalar], Any]) -> Any:
        return Scalar(self.dtype, function(self), self.metadata)

    def set_value(self, blob: Any) -> None:
        """A reference, or values, which take its dtype."""
        if blob is not None and not isinstance(blob, BlobReference):
            if isinstance(blob, str | bytes):
                raise BadType("a Scalar holds a BlobReference or values, and not a name")
            kind = self.dtype.base
            blob = np.array(blob, None if kind.kind in "VSU" else kind, ndmin=1)
            blob = blob.reshape(-1, *self.dtype.shape) if self.dtype.shape else blob
        self._blob = blob

    def field_type(self) -> Any:
        return self.dtype

    def get(self) -> Any:
        require(self._blob is not None, "the field holds no blob")
        return self._blob

    __call__ = get


def as_field(given: Any) -> Field:
    """A dtype stands for a leaf of that type, and a blob or an array for one that holds it."""
    if isinstance(given, Field):
        return given
    if isinstance(given, np.ndarray):
        return Scalar((given.dtype, given.shape[1:]), given)
    return Scalar(blob=given) if isinstance(given, BlobReference) else Scalar(given)


class Struct(Field):
    """Fields in order, each given with its name. They are its items and its attributes."""

    def __init__(self, *fields: tuple[str, Any]) -> None:
        self.fields = {name: as_field(field) for name, field in fields}
        are_plain = all(name and FIELD_SEPARATOR not in name for name in self.fields)
        require(are_plain and len(self.fields) == len(fields), "fields need distinct, plain names")

    def _leaves(self) -> Iterator[tuple[tuple[str, ...], Scalar]]:
        for name, field in self.fields.items():
            yield from (((name, *path), leaf) for path, leaf in field._leaves())

    def mapped(self, function: Callable[[Scalar], Any]) -> Any:
        copy = object.__new__(type(self))
        copy.fields = {name: field.mapped(function) for name, field in self.fields.items()}
        return copy

    def get_children(self) -> list[tuple[str, Field]]:
        return list(self.fields.items())

    def __len__(self) -> int:
        return len(self.fields)

    def __contains__(self, name: str) -> bool:
        first, _, rest = name.partition(FIELD_SEPARATOR)
        field = self.fields.get(first)
        return field is not None and (not rest or (isinstance(field, Struct) and rest in field))

    def __getitem__(self, key: Any) -> Any:
        """By a place or a name. In a name, `:` leads to an inner field."""
        if isinstance(key, int):
            return list(self.fields.values())[key]
        first, _, rest = key.partition(FIELD_SEPARATOR)
        field: Any = self.fields[first]
        return field[rest] if rest else field

    def __getattr__(self, name: str) -> Any:
        if name not in (fields := vars(self).get("fields", {})):
            raise AttributeError(f"the record has no field {name!r}")
        return fields[name]

    def __add__(self, other: Struct) -> Struct:
        """Fields that both have must be structs, and are added in turn."""
        fields: dict[str, Any] = dict(self.fields)
        for name, field in other.fields.items():
            fields[name] = fields[name] + field if name in fields else field
        return Struct(*fields.items())


class List(Struct):
    """Items of varying number: `lengths`, and the `values` of all of them."""

    def __init__(self, values: Any, lengths_blob: Any = None) -> None:
        super().__init__(("lengths", Scalar(np.int32, lengths_blob)), ("values", values))

    @property
    def items(self) -> Field:
        return self.fields["values"]

    value = items


def from_blob_list(schema: Field, values: Iterable[Any]) -> Any:
    """A copy whose leaves hold these, in order."""
    given, count = list(values), len(schema.all_scalars())
    require(len(given) == count, f"the record has {count} fields, but got {len(given)} blobs")
    return schema.mapped(lambda _: given.pop(0))


def NewRecord(net: Any, schema: Field) -> Any:
    """A copy whose leaves are new blobs of a net."""
    names = [name or "unnamed_scalar" for name in schema.field_names()]
    return from_blob_list(schema, map(net.NextScopedBlob, names))
