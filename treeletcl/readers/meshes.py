"""What the mesh formats share: polygons, strips, and the files that a mesh refers to."""

import io
import re
import warnings
from pathlib import Path

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Int32s, Int64s

MAX_CONCAVE_CORNERS = 20_000
MAX_TEXTURE_SIDE = 16_384


def checked_indices(values: Array, count: int, what: str = "vertices") -> Int32s | Int64s:
    """Return a file's indices, once they are known to be whole and below `count`."""
    is_narrow = values.dtype in (np.int32, np.uint32) and count <= 2**31
    # Read as unsigned, negative numbers are large, so one pass checks both ends.
    checked = values.view(np.uint32) if is_narrow else values
    if values.size and not ((is_narrow or checked.min() >= 0) and checked.max() < count):
        raise ValueError(f"a face names one of its {what} that is missing; there are {count:,}")
    indices = values.view(np.int32) if is_narrow else values.astype(np.int64, copy=False)
    if values.dtype.kind == "f" and (indices != values).any():
        raise ValueError(f"a face names its {what} by a fraction")
    return indices


def triangulate(vertices: Array, corners: Array, sizes: Array) -> tuple[Int64s | slice, Int64s | slice]:
    """Cut polygons, convex or not, into triangles.

    Polygon i has the next `sizes[i]` of `corners`, which index `vertices`. Returns the positions in
    `corners` of each triangle's three corners in turn, and each triangle's polygon. If all polygons are
    triangles, both are whole slices, so that indexing by them copies nothing.
    """
    if (sizes == 3).all():
        return slice(None), slice(None)
    sizes = sizes.astype(np.int64, copy=False)
    starts = np.cumsum(sizes) - sizes
    triangles, owners = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    order = np.argsort(sizes, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        size = int(sizes[group[0]])
        step = max(1, (1 << 15) // max(size, 1))
        for start in range(0, len(group) if size >= 3 else 0, step):
            polygons = group[start : start + step]
            cuts = _cut(vertices, corners[starts[polygons, None] + np.arange(size)])
            triangles.append((starts[polygons, None, None] + cuts).ravel())
            owners.append(np.repeat(polygons, size - 2))
    return np.concatenate(triangles), np.concatenate(owners)


def _cut(vertices: Array, polygons: Array) -> Int64s:
    """Return the corner numbers of the triangles of n polygons of one size, as (n, size - 2, 3).

    A fan serves convex polygons, the other diagonal a concave quad, and ear clipping the rest.
    """
    count, size = polygons.shape
    fan = np.stack([np.zeros(size - 2, np.int64), np.arange(1, size - 1), np.arange(2, size)], axis=1)
    cuts = np.tile(fan, (count, 1, 1))
    if size == 3:
        return cuts
    with np.errstate(all="ignore"):  # Mesh refuses vertices that are not finite.
        points = vertices.take(polygons, axis=0).astype(np.float64, copy=False)
        points = points - points[:, :1]
        areas = np.cross(points[:, 1:-1], points[:, 2:])
        normals = areas.sum(axis=1)
        # A fan covers its polygon exactly when none of its triangles faces backwards.
        folded = np.flatnonzero((np.einsum("ptk,pk->pt", areas, normals) < 0).any(axis=1))
    if size == 4:
        cuts[folded] = (fan + 1) % 4
    elif len(folded):
        import mapbox_earcut

        if size > MAX_CONCAVE_CORNERS:
            raise ValueError(f"a concave polygon has {size:,} corners; the limit is {MAX_CONCAVE_CORNERS:,}")
        for polygon in folded:
            flat = np.delete(points[polygon], np.abs(normals[polygon]).argmax(), axis=1)
            ears = mapbox_earcut.triangulate_float64(flat, np.array([size], np.uint32)).reshape(-1, 3)
            if len(ears):
                # Earcut winds every polygon one way. Corners on a straight line give no ear, so triangles
                # without area make up the size - 2.
                a, b, c = points[polygon, ears.T]
                is_reversed = np.cross(b - a, c - a).sum(axis=0) @ normals[polygon] < 0
                cuts[polygon] = ears[0, 0]
                cuts[polygon, : len(ears)] = (ears[:, ::-1] if is_reversed else ears)[: size - 2]
    return cuts


def strip_triangles(indices: Array) -> Array:
    """Return the triangles of strips, without degenerate ones. A negative index starts a new strip."""
    a, b, c = indices[:-2], indices[1:-1], indices[2:]
    firsts = np.flatnonzero(((a | b | c) >= 0) & (a != b) & (b != c) & (c != a))
    # Every second triangle of a strip is listed backwards.
    starts = np.append(0, np.flatnonzero(indices < 0) + 1)
    is_odd = (firsts ^ starts.repeat(np.diff(starts, append=len(indices)))[firsts]) & 1
    return np.stack([indices[firsts + is_odd], indices[firsts + 1 - is_odd], c[firsts]], axis=1)


def compact(faces: Array, vertex_count: int) -> tuple[Array | slice, Array]:
    """Drop unused vertices. Return a selection of the used ones, and the faces renumbered for it."""
    if faces.size < vertex_count // 16:
        used, numbers = np.unique(faces.ravel(), return_inverse=True)
        return used, numbers.reshape(faces.shape)
    is_used = np.zeros(vertex_count, bool)
    is_used[faces] = True
    return (slice(None), faces) if is_used.all() else (is_used, (np.cumsum(is_used) - 1)[faces])


def split_by_uv(corners: Array, uv_indices: Array) -> tuple[Int64s, Int64s, Int64s]:
    """Make a vertex of each distinct pair of a position's index and a uv's index.

    Returns each new vertex's position index and uv index, and the faces as new vertices.
    """
    span = int(uv_indices.max(initial=0)) + 1
    pairs, faces = np.unique(corners.ravel() * np.int64(span) + uv_indices.ravel(), return_inverse=True)
    return pairs // span, pairs % span, faces.reshape(-1, 3)


def with_decimal_points(block: bytes) -> bytes:
    """Undo the decimal commas that an exporter's locale put into the numbers of OBJ or STL text.

    A block that also has decimal points, or whose commas could all separate thousands, stays as it is.
    """
    if b"," not in block:
        return block
    lines = re.compile(rb"(?im)^[ \t]*(?:v|vt|vertex)[ \t][^#\r\n]*")
    numbers = b"\n".join(lines.findall(block))
    if b"." in numbers or not re.search(rb",(?!\d{3}\b)", numbers):
        return block
    return lines.sub(lambda line: line[0].replace(b",", b"."), block)


def find_companion(owner: Path, reference: str) -> Path | None:
    """Find the local file that `owner` refers to, also where another system wrote the reference.

    A URL, a network share or an absolute path is never opened: its last part is looked for beside `owner`.
    """
    reference = reference.strip().strip('"').replace("\\", "/")
    parts = [part for part in reference.split("/") if part not in ("", ".")]
    is_relative = not re.match(r"/|[a-zA-Z][\w+.-]*:", reference)
    for candidate in ([parts] if is_relative else []) + [parts[-1:], ["textures", *parts[-1:]]]:
        found = owner.parent
        try:
            for part in candidate:
                if ":" in part or not (found / part).exists():
                    part = {entry.name.lower(): entry.name for entry in found.iterdir()}[part.lower()]
                found /= part
            if found.is_file():
                return found
        except (KeyError, OSError):
            continue
    return None


def find_optional(owner: Path, reference: str) -> Path | None:
    """Find a material or a texture. The shape does not depend on it, so its absence is a warning."""
    found = find_companion(owner, reference)
    if not found:
        warnings.warn(
            f"{owner}: {reference[:200]!r} is not beside it; its colours are left out", stacklevel=2
        )
    return found


def load_texture(source: Path | bytes) -> Bytes:
    """Decode an image to uint8 of shape (height, width, 3), or 4 if it has alpha."""
    from PIL import Image

    formats = ["PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "DDS", "PPM", "TGA"]
    name = source.name if isinstance(source, Path) else "that it embeds"
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source), formats=formats) as image:
            if max(image.size) > MAX_TEXTURE_SIDE:
                raise ValueError(f"it is {image.width} x {image.height}; the limit is {MAX_TEXTURE_SIDE}")
            if image.mode.startswith("I;16"):  # Pillow's conversion would clip, not scale.
                return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
            return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    except (OSError, ValueError, SyntaxError, NotImplementedError, Image.DecompressionBombError) as error:
        raise ValueError(f"the texture {name} cannot be read: {error}") from error
