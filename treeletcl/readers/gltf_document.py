"""The glTF 2.0 container: its JSON, and the buffers, accessors and images that it describes."""

import base64
import json
import struct
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from treeletcl.arrays.types import Array, Bytes
from treeletcl.readers import meshes
from treeletcl.readers.reading import read_span

MAX_UNSTORED_VALUES = 1 << 24

Json = dict[str, Any]

_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}


class Document:
    """A ``.gltf`` or ``.glb`` file. Buffers are read when they are first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffers: dict[int, bytes | memoryview] = {}
        self._binary_span: tuple[int, int] | None = None
        with path.open("rb") as file:
            text = file.read(20)
            if text[:4] == b"glTF":
                version, size, text_size = struct.unpack_from("<III", text.ljust(20, b"\xff"), 4)
                if version == 1:
                    raise ValueError("it is glTF 1; convert it to glTF 2")
                held = path.stat().st_size
                text = file.read(min(text_size, held)).rstrip(b"\0")
                if found := (after := file.read(11)).find(b"BIN\0", 4) + 1:  # Some sizes omit the padding.
                    length = int.from_bytes(after[found - 5 : found - 1], "little")
                    self._binary_span = 23 + text_size + found, length
                    size = min(size, sum(self._binary_span))  # Some exporters overstate the total.
                if max(size, 20 + text_size) > held:
                    raise ValueError(f"it is truncated: it declares {size:,} bytes and holds {held:,}")
            else:
                text += file.read()
        try:
            self.json: Json = json.loads(text)
            version = self.json["asset"]["version"]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"it is truncated, or is no glTF file: {error}") from error
        if not str(version).startswith("2"):
            raise ValueError(f"it is glTF {version}; convert it to glTF 2")

    def item(self, kind: str, index: Any) -> Json:
        """Return an entry of one of the file's lists, such as a node or a material."""
        items = self.json.get(kind, [])
        if not isinstance(index, int) or not 0 <= index < len(items):
            raise ValueError(f"it refers to {kind}[{index!r}], and there are {len(items)}")
        found: Json = items[index]
        return found

    def locate(self, item: Json, *, needed: bool) -> Path | None:
        """Return the file that holds a buffer or an image, unless it is embedded."""
        uri = item.get("uri", "data:")
        if uri.startswith("data:"):
            return None
        found = meshes.find_companion(self.path, unquote(uri))
        found = found or (meshes.find_companion if needed else meshes.find_optional)(self.path, uri)
        if needed and not found:
            raise ValueError(f"its buffer {uri[:200]!r} is not beside it; only local files are read")
        return found

    def _buffer(self, index: int) -> bytes | memoryview:
        buffer = self.item("buffers", index)
        if index not in self._buffers:
            file, (start, size) = self.locate(buffer, needed=True), (0, sys.maxsize)
            if "uri" not in buffer and self._binary_span:
                file, (start, size) = self.path, self._binary_span
            if file:
                self._buffers[index] = read_span(file, start, size)
            else:
                self._buffers[index] = _decode_uri(buffer["uri"])
        return self._buffers[index]

    def view(self, index: int) -> memoryview:
        """Return the bytes of a buffer view."""
        view = self.item("bufferViews", index)
        data, start, size = self._buffer(view["buffer"]), view.get("byteOffset", 0), view["byteLength"]
        if min(start, size) < 0 or start + size > len(data):
            raise ValueError(f"a buffer is truncated: it needs {start + size:,} bytes and has {len(data):,}")
        return memoryview(data)[start : start + size]

    def _values(self, entry: Json, component: int, count: int, width: int) -> Array:
        """Return an accessor's rows, as a strided view of its buffer."""
        dtype, data = np.dtype(_COMPONENTS[component]), self.view(entry["bufferView"])
        row_bytes, start = dtype.itemsize * width, entry.get("byteOffset", 0)
        stride = self.item("bufferViews", entry["bufferView"]).get("byteStride") or row_bytes
        if (
            min(start, count) < 0
            or stride < row_bytes
            or start + (count - 1) * stride + row_bytes > len(data)
        ):
            raise ValueError(f"an accessor of {count:,} items does not fit its view of {len(data):,} bytes")
        return np.ndarray((count, width), dtype, data, start, (stride, dtype.itemsize))

    def accessor(self, index: int, decoded: Array | None = None) -> Array:
        """Return an accessor's values, a row an item. `decoded` are those from a compressed stream."""
        accessor = self.item("accessors", index)
        component, count, width = accessor["componentType"], accessor["count"], _WIDTHS[accessor["type"]]
        if decoded is not None:
            values = decoded
        elif "bufferView" in accessor:
            values = self._values(accessor, component, count, width)
        elif count * width > MAX_UNSTORED_VALUES:
            raise ValueError(f"an accessor without data has more than {MAX_UNSTORED_VALUES:,} values")
        else:
            values = np.zeros((count, width), _COMPONENTS[component])
        if sparse := accessor.get("sparse"):
            rows = self._values(sparse["indices"], sparse["indices"]["componentType"], sparse["count"], 1)
            values = values.copy()
            values[rows[:, 0]] = self._values(sparse["values"], component, sparse["count"], width)
        if accessor.get("normalized") and values.dtype.kind != "f":
            return np.maximum(values / np.iinfo(_COMPONENTS[component]).max, -1.0)
        return values

    def image(self, index: int) -> Bytes | None:
        """Return an image's pixels, or None if its file is missing."""
        image = self.item("images", index)
        if "bufferView" in image:
            return meshes.load_texture(bytes(self.view(image["bufferView"])))
        if image["uri"].startswith("data:"):
            return meshes.load_texture(_decode_uri(image["uri"]))
        file = self.locate(image, needed=False)
        return meshes.load_texture(file) if file else None


def _decode_uri(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2] + "==")
