"""A Hypothesis state machine that streams a scene through small pools, and audits the page table."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

import treeletcl as tcl
from treeletcl.arrays.types import Array
from treeletcl.cache.eviction import EvictionPolicy, LeastRecentlyUsed
from treeletcl.files.writing import StrPath
from treeletcl.streaming.budget import Budget, least_slots
from treeletcl.streaming.interface import STREAM
from treeletcl.streaming.streamer import SceneStreamer
from treeletcl.testing.calls import Checked, Spy, recorded
from treeletcl.testing.machine import SEEDS, Machine
from treeletcl.tree.layout import HEADER, LINK, MISSING, VOTES, remote_links

_SIZE = (32, 24)
_PATIENCE_FRAMES = 400


class CheckedScene(Checked):
    """A scene in a small pool, beside the same scene wholly resident.

    The pool has `slot_count` slots or a `share` of the treelets, but at least the minimum.
    """

    @recorded
    def __init__(
        self,
        eviction: Callable[[], EvictionPolicy] = LeastRecentlyUsed,
        path: StrPath | None = None,
        slot_count: int = 0,
        share: float = 0,
    ) -> None:
        path = path or Path(_small_scene().name, "scene.tlt")
        self.whole = self.cleanup.enter_context(tcl.open(path))
        info = self.whole.info
        slot_count = max(slot_count, int(share * info.treelet_count), least_slots(info.depth))
        self.budget = Budget(slot_count, info.treelet_bytes).total_bytes
        policy = Spy(self, eviction(), "rank")
        self.scene = self.cleanup.enter_context(tcl.open(path, self.budget, eviction=policy))
        self.renderer, self.reference = (tcl.Renderer(s, _SIZE, samples=1) for s in (self.scene, self.whole))

    @recorded
    def cast(self, seed: int, count: int) -> None:
        origins, targets = self._points(seed, 2 * count).reshape(2, count, 3)
        found, expected = (scene.cast(origins, targets - origins) for scene in (self.scene, self.whole))
        for name in ("hit", "t", "voxel", "normal"):
            np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)
        for name, values in expected.attributes.items():
            np.testing.assert_array_equal(found.attributes[name], values, name)

    @recorded
    def render(self, seed: int) -> None:
        camera = self._camera(seed)
        np.testing.assert_array_equal(self.renderer.render(camera).color, self.reference.render(camera).color)

    @recorded
    def step(self, seed: int, treelets: int) -> None:
        budget, before = treelets * self.scene.info.treelet_bytes, self.scene.stats.bytes_uploaded
        self.renderer.step(self._camera(seed), budget)
        uploaded = self.scene.stats.bytes_uploaded - before
        assert not before or uploaded <= budget, f"a frame uploaded {uploaded} bytes of a budget of {budget}"

    @recorded
    def rest(self, seed: int) -> None:
        camera = self._camera(seed)
        frames = (self.renderer.step(camera) for _ in range(_PATIENCE_FRAMES))
        assert any(frame.settled for frame in frames), "a still camera's requests never end"

    def check(self) -> None:
        held = self.scene.stats.device_bytes
        assert held <= self.budget, f"the scene holds {held} bytes of a budget of {self.budget}"
        if self.scene.stats.resident_count:
            audit(self.scene)

    def _points(self, seed: int, count: int) -> Array:
        low, high = self.scene.info.bounds
        points: Array = low + (high - low) * np.random.default_rng(seed).uniform(-0.3, 1.3, (count, 3))
        return points

    def _camera(self, seed: int) -> "tcl.Camera":
        return tcl.Camera(self._points(seed, 1)[0], self.scene.info.bounds.mean(axis=0))


class StreamingMachine(Machine[CheckedScene]):
    """Random rays, cameras and budgets on one scene."""

    eviction: ClassVar[Callable[[], EvictionPolicy]] = LeastRecentlyUsed
    path: ClassVar[StrPath | None] = None
    steps = 12

    @initialize(share=st.sampled_from([0, 0.02, 0.1, 0.3, 0.7]))
    def open(self, share: float) -> None:
        self.checked = CheckedScene(type(self).eviction, type(self).path, share=share)

    @rule(seed=SEEDS, count=st.sampled_from([1, 7, 300]))
    def cast(self, seed: int, count: int) -> None:
        self.checked.cast(seed, count)

    @rule(seed=SEEDS)
    def render(self, seed: int) -> None:
        self.checked.render(seed)

    @rule(seed=SEEDS, treelets=st.integers(0, 8))
    def step(self, seed: int, treelets: int) -> None:
        self.checked.step(seed, treelets)

    @rule(seed=SEEDS)
    def rest(self, seed: int) -> None:
        self.checked.rest(seed)

    def tour(self) -> Iterator[None]:
        """Make sure that the policy is asked, with few candidates and with many."""
        for share in (0, 0.3):
            self.open(share)
            self.cast(0, 300)
            self.rest(1)
            yield


def audit(scene: "tcl.Scene") -> None:
    """Assert that the device's treelets and links are the file's, and agree with the host's records."""
    streamer = scene._device.streamer()
    assert isinstance(streamer, SceneStreamer)
    cache, table, residents = streamer.cache, streamer.table, streamer.cache.residents
    slots = residents.occupied()
    pages = residents.page[slots]
    assert len(slots) == cache.stats.resident_count, "the pool has slots that no treelet owns"
    assert (residents.find(pages) == slots).all(), "a treelet has two slots"
    on_device, in_file = cache.pool.read(slots, STREAM), np.empty((len(slots), cache.page_bytes), np.uint8)
    scene._store.read(pages, table.checksum[slots], in_file)

    rows, quads, links = remote_links(on_device, np.arange(len(slots)))
    is_missing = links["target"] >= MISSING
    assert not (links["target"][is_missing] & VOTES).any(), "a request is stuck in its link"
    assert not links["stamp"][is_missing].any(), "a missing link has a stamp"
    parents, quads, links = slots[rows[~is_missing]], quads[~is_missing], links[~is_missing]
    targets = parents ^ links["target"] >> table.quad_shift
    owned = np.append(targets, streamer.root.slot)
    assert np.array_equal(np.sort(owned), slots), "the resident treelets don't form one tree"
    assert (residents.page[targets] == residents.page[parents] - links["distance"]).all(), (
        "a link leads to an evicted treelet"
    )
    assert (table.link[targets] == parents << table.quad_shift | quads).all(), (
        "the host doesn't know of a link"
    )
    holds = np.bincount(np.append(parents, streamer.root.slot), minlength=len(residents.holds))
    assert (residents.holds == holds).all(), "a parent isn't held by exactly its resident children"

    for treelets in (on_device, in_file):
        treelets.view(HEADER)["stamp"][:, 0] = 0
        first = 1 + treelets.view(HEADER)["node_count"][:, :1]
        quad = np.arange(treelets.view(LINK).shape[1])
        is_link = (first <= quad) & (quad < first + treelets.view(HEADER)["link_count"][:, :1])
        treelets.view(LINK)["stamp"][is_link] = treelets.view(LINK)["target"][is_link] = 0
    assert (on_device == in_file).all(), "a slot doesn't hold its treelet's bytes"


def streaming_machine(
    eviction: Callable[[], EvictionPolicy] = LeastRecentlyUsed, path: StrPath | None = None
) -> type[StreamingMachine]:
    """Return a machine for an eviction policy's class, on a scene file of yours or a small built-in one."""
    return StreamingMachine.having(eviction=eviction, path=path)


def fuzz_streaming(
    eviction: Callable[[], EvictionPolicy] = LeastRecentlyUsed,
    path: StrPath | None = None,
    *,
    examples: int = 20,
) -> None:
    """Run `streaming_machine` now. A fault is raised as by `fuzz_pool`."""
    streaming_machine(eviction, path).fuzz(examples)


@functools.cache
def _small_scene() -> tempfile.TemporaryDirectory[str]:
    """A floor, a solid block and dust, in some 200 treelets of 1 KiB. The folder is removed at exit."""
    random = np.random.default_rng(0)
    floor, block = np.argwhere(np.ones((150, 150, 1))), np.argwhere(np.ones((20, 20, 20))) + 30
    coords = np.concatenate([floor, random.integers(0, (150, 150, 80), (3000, 3)), block])
    color = random.integers(0, 256, (len(coords), 3))
    color[-len(block) :] = 200
    folder = tempfile.TemporaryDirectory()
    tcl.build(tcl.Voxels(coords - 40, color=color), Path(folder.name, "scene.tlt"), treelet_bytes=1024)
    return folder
