"""Rows as mappings, so that `pandas.DataFrame(rows)` and `dict(row)` have a column for each key."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, cast


@Mapping.register
class Columns:
    """For a struct, which cannot have Mapping itself for a base. Its keys are those of `--json`."""

    __slots__ = ()

    def _keys(self) -> tuple[str, ...]:
        return cast("tuple[str, ...]", cast("Any", self).__struct_fields__)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys():
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._keys() else default

    def keys(self) -> KeysView[str]:
        return KeysView(cast("Mapping[str, Any]", self))

    def items(self) -> ItemsView[str, Any]:
        return ItemsView(cast("Mapping[str, Any]", self))

    def values(self) -> ValuesView[Any]:
        return ValuesView(cast("Mapping[str, Any]", self))
