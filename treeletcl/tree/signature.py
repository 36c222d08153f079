"""Recognizing a scene file by its first bytes. It imports no NumPy, so that commands start quickly."""

from treeletcl.files.addresses import Address, Location
from treeletcl.files.writing import Kind

MAGIC = b"\x89TLT\r\n\x1a\n"
COPY_BYTES = 4096
"""The size of each of the header's two copies."""

SCENE = Kind(
    "a treeletcl scene",
    lambda file: any(file.read(COPY_BYTES).startswith(MAGIC) for _ in range(2)),
    has_writers=True,
)
"""A scene of any format, even with one copy of the header damaged."""


def is_scene(path: Location) -> bool:
    """Whether to open a file as a scene, and not as a source: by its name, or else its first bytes."""
    if isinstance(path, Address) or path.suffix.lower() == ".tlt":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
