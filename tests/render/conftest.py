import pytest

import treeletcl as tcl
from treeletcl.builder.landscape import landscape


@pytest.fixture(scope="session")
def land(tmp_path_factory):
    """A file of some 400 small treelets."""
    return tcl.build(
        landscape(256, 1), tmp_path_factory.mktemp("render") / "land.tlt", treelet_bytes=1024
    ).path


@pytest.fixture
def scene(land, queue):
    with tcl.open(land, queue=queue) as opened:
        yield opened
