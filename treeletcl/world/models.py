"""The scenes of a world, each held once however many instances it has."""

import hashlib
import heapq
import os
import pickle
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np

from treeletcl.arrays.types import Bytes, Int64s
from treeletcl.cache.table import grown
from treeletcl.data.sources import Mesh, Points, Voxels
from treeletcl.errors import SceneError, SceneFileError
from treeletcl.files.addresses import Address, AnyLocation, as_location
from treeletcl.files.writing import StrPath
from treeletcl.scene import Scene
from treeletcl.tree.opening import open_store
from treeletcl.tree.schema import Schema
from treeletcl.tree.signature import is_scene
from treeletcl.tree.store import Store
from treeletcl.world.attributes import Kinds, joined

ModelSource = AnyLocation | Scene | Voxels | Points | Mesh

_MOST_OPEN_FILES = 32
"""Further files are opened for each read: some systems allow a process only 256."""
SUMMARY = np.dtype(
    [
        ("box", np.float64, 7),
        *((name, np.int64) for name in ("depth", "treelet_bytes", "treelet_count", "used_bytes")),
    ]
)
"""A row for each model, so that sums over them need no Python loop. `box` is as in `transforms`."""


class _ReopeningStore(Store):
    """A store that has its file open only while it reads."""

    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        with self.file:
            self._status = os.fstat(self.file.fileno())

    def read_unchecked(self, pages: Int64s, out: Bytes) -> None:
        with Store(str(self.path)) as store:
            if not os.path.samestat(self._status, os.fstat(store.file.fileno())):
                raise SceneFileError(f"{self.path} was replaced after it joined the world; add it again")
            store.read_unchecked(pages, out)


class Model:
    """A scene in a world. `store` and `header` are the state of it that the world shows."""

    def __init__(
        self, key: Hashable, store: Store, scene: Scene | None = None, is_built: bool = False
    ) -> None:
        self.key, self.store, self.header, self.scene = key, store, store.header, scene
        self.may_change, self._is_built = scene is not None and scene.writable, is_built
        self.number, self.instance_count = -1, 0

    def snapshot(self) -> Store:
        """Return the scene's last finished state."""
        return _state_of(self.scene) if self.scene else self.store

    def close(self) -> None:
        """Close the file if the world opened it, and delete it if the world built it."""
        if self.scene is None:
            self.store.close()
        if self._is_built:
            Path(str(self.store.path)).unlink(missing_ok=True)


class Models:
    """The models by number. The world's lock guards every call but `prepare`."""

    def __init__(self) -> None:
        self.by_number: list[Model | None] = []
        self.summaries = np.zeros(0, SUMMARY)
        self.changed: set[int] = set()
        """The numbers that were given, edited or freed since the device last followed."""
        self.editable: dict[Model, Scene] = {}
        self._by_key: dict[Hashable, Model] = {}
        self._with_files: set[Model] = set()
        self._free: list[int] = []
        self._schemas: Counter[Schema] = Counter()
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._folder_lock = threading.Lock()

    def __getitem__(self, number: int) -> Model:
        model = self.by_number[number]
        assert model
        return model

    @property
    def kinds(self) -> Kinds:
        """The distinct schemas."""
        return tuple(self._schemas)

    def prepare(self, source: ModelSource, options: dict[str, Any]) -> Callable[[], Model]:
        """Open or build a source unless the world has it, and return a function that gives its model."""
        if isinstance(source, str | os.PathLike):
            source = as_location(source)
        key = _key(source, options)
        made = None if key in self._by_key else self._make(key, source, options)

        def model() -> Model:
            if made and key in self._by_key:
                made.close()
            return self._by_key.get(key) or made or self._make(key, source, options)

        return model

    def join(self, model: Model, check_budget: Callable[[Model], None]) -> None:
        """Give a number to a model that has none. Raise if it clashes with the others, or with the budget."""
        if model.key in self._by_key:
            check_budget(model)
            return
        try:
            joined(tuple(dict.fromkeys([*self._schemas, model.header.schema])))
            check_budget(model)
        except BaseException:
            model.close()
            raise
        if not self._free:
            self._free.append(len(self.by_number))
            self.by_number.append(None)
            self.summaries = grown(self.summaries, len(self.by_number))
        model.number = heapq.heappop(self._free)
        self.by_number[model.number] = self._by_key[model.key] = model
        if model.scene and model.may_change:
            self.editable[model] = model.scene
        elif not model.scene and type(model.store) is Store:
            self._with_files.add(model)
        self._summarize(model)

    def count_with(self, model: Model) -> int:
        """Return how long `by_number` is once a model has joined."""
        return len(self.by_number) + (model.key not in self._by_key and not self._free)

    def count(self, number: int, change: int) -> None:
        """Change a model's count of instances. With none, the model goes."""
        model = self[number]
        model.instance_count += change
        if not model.instance_count:
            self.by_number[number], self.summaries[number] = None, 0
            self._schemas -= Counter([model.header.schema])
            del self._by_key[model.key]
            self.editable.pop(model, None)
            self._with_files.discard(model)
            heapq.heappush(self._free, number)
            self.changed.add(number)
            model.close()

    def follow_edits(self) -> bool:
        """Switch to the last finished state of each writable scene. Return whether any has changed."""
        states = {model: model.snapshot() for model in self.editable}
        edited = [model for model, store in states.items() if store.header is not model.header]
        if edited:
            joined(tuple(dict.fromkeys([*self._schemas, *(states[model].header.schema for model in edited)])))
        for model in edited:
            before, model.store, model.header = model.header, states[model], states[model].header
            self._summarize(model)
            self._schemas -= Counter([before.schema])
        return bool(edited)

    def close(self) -> None:
        """Close the files that the world opened, and delete those that it built."""
        for model in self._by_key.values():
            model.close()
        if self._folder:
            self._folder.cleanup()

    def _make(self, key: Hashable, source: ModelSource, options: dict[str, Any]) -> Model:
        opener = Store if len(self._with_files) < _MOST_OPEN_FILES else _ReopeningStore
        if isinstance(source, Scene | Address) or (isinstance(source, Path) and is_scene(source)):
            if options:
                raise ValueError(
                    f"{', '.join(options)}: options are for sources to build, and this is a scene"
                )
            if isinstance(source, Scene):
                return Model(key, _state_of(source), source)
            return Model(key, opener(source.absolute()) if isinstance(source, Path) else open_store(source))
        from treeletcl.builder.pipeline import build

        with self._folder_lock:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="treeletcl-")
        path = Path(self._folder.name, f"{os.urandom(8).hex()}.tlt")
        build(source, path, **options)
        return Model(key, opener(path), is_built=True)

    def _summarize(self, model: Model) -> None:
        header = model.header
        middle = header.origin + np.add(header.low, header.high) * header.voxel_size / 2
        box = *middle, *np.subtract(header.high, header.low) * header.voxel_size / 2, header.voxel_size
        self.summaries[model.number] = box, *(getattr(header, name) for name in (SUMMARY.names or ())[1:])
        self._schemas[header.schema] += 1
        self.changed.add(model.number)


def _state_of(scene: Scene) -> Store:
    if scene.closed:
        raise SceneError(f"The scene {scene.path} is closed; keep it open while it is in a world")
    return scene._snapshot()


def _key(source: ModelSource, options: dict[str, Any]) -> Hashable:
    """Return a key that two sources share only if they make the same model."""
    if isinstance(source, Scene | Address):
        return source, repr(options)
    if isinstance(source, Voxels | Points | Mesh):
        return hashlib.sha256(pickle.dumps(source)).digest(), repr(options)
    if not isinstance(source, Path):
        raise TypeError(
            f"a world takes a path, a Scene, Voxels, Points or a Mesh, not {type(source).__name__}"
        )
    try:
        status = source.stat()
    except OSError:
        return source, repr(options)  # Opening or building it will say what is wrong.
    return source.resolve(), status.st_ino, status.st_mtime_ns, status.st_size, repr(options)
