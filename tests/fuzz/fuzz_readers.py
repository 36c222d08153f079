"""Fuzz a reader with atheris: any bytes must give chunks or a SourceError, within caps on memory and time.

    python -m tests.fuzz.fuzz_readers .ply -max_total_time=60

The first argument is a suffix, or ``.mtl``. Further arguments go to libFuzzer; one may name a folder of
seeds, or a saved input to run again.
"""

import contextlib
import io
import itertools
import random
import re
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["treeletcl"]):
    from treeletcl import SourceError
    from treeletcl.readers import FORMATS, open_source

    for module in set(FORMATS.values()):
        __import__(f"treeletcl.readers.{module}")

from tests.readers.source_files import examples, saved

CAPS = ["-rss_limit_mb=1024", "-malloc_limit_mb=1024", "-timeout=5", "-max_len=8192"]
MAX_CHUNKS = 64  # A small file may rightly describe very many voxels.
TOKEN = re.compile(rb"""-?\d[\d.e]*|"[^"]*"|'[^']*'|\[[^][]*\]|\{[^{}]*\}|\([^()]*\)|[A-Za-z_]+""")
EXTREMES = b"""0 -1 1 3 0.5 255 65536 2147483648 9007199254740993 99999999999999999999 1e308 1e999 NaN nan
null true True [] {} () [0] [[]] "" "x" '' 'O' '<U9' 'V0' '<c8' (0,3) (3,) (99999999999,3)
list double""".split()


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Changes to bytes seldom get past a checksum or a JSON parser, so change members and tokens too."""
    rng = random.Random(seed)
    if data.startswith(b"PK") and rng.random() < 0.7:
        with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as old:
            chosen = rng.choice(old.namelist())
            with zipfile.ZipFile(stream := io.BytesIO(), "w") as new:
                for name in old.namelist():
                    content = old.read(name)
                    new.writestr(name, mutate(content, max_size, seed + 1) if name == chosen else content)
            return stream.getvalue()[:max_size]
    start = rng.randrange(len(data) + 1)
    if rng.random() < 0.5 and (token := TOKEN.search(data, start)):
        new = rng.choice(rng.choice([EXTREMES, TOKEN.findall(data)]))
        changed = data[: token.start()] + new + data[token.end() :]
        if data.startswith(b"\x93NUMPY") and b"\n" in changed[10:]:
            changed = changed[:8] + (changed.index(b"\n", 10) - 9).to_bytes(2, "little") + changed[10:]
        return changed[:max_size]
    return atheris.Mutate(data, max_size)


def main() -> None:
    suffix, *options = sys.argv[1:]
    warnings.filterwarnings("ignore", category=UserWarning)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, data in examples().items():
            saved(folder, file, data)
            if file.endswith(suffix):
                saved(folder / "seeds", file, data)

        def read(data: bytes) -> None:
            path = saved(folder, f"shape{suffix}", data)
            with contextlib.suppress(SourceError):
                reading = open_source(path.with_suffix(".obj") if suffix == ".mtl" else path)
                assert all(map(len, itertools.islice(reading.chunks(1 << 16), MAX_CHUNKS)))

        is_replay = any(Path(option).is_file() for option in options)
        seeds = [] if is_replay else [str(folder / "seeds")]
        atheris.Setup([sys.argv[0], *CAPS, *seeds, *options], read, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
