import contextlib

import pytest
from world_cases import sources

import treeletcl as tcl


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(tcl.open(tcl.build(voxels, folder / f"{index}.tlt", treelet_bytes=size).path))
            for index, (voxels, size) in enumerate(sources())
        ]
