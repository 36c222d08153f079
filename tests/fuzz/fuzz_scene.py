"""Fuzz the scene file with atheris: any bytes must work or give a TreeletError, in capped memory and time.

    python -m tests.fuzz.fuzz_scene -max_total_time=60

Checksums are mended after each change, so that it reaches the parsers and the kernels.
Arguments go to libFuzzer.
"""

import contextlib
import json
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["treeletcl"]):
    import treeletcl as tcl
    from tests.forging import exercise, forge

    tcl.open, tcl.verify  # noqa: B018  (Names load lazily, and these must load here.)

CAPS = ["-rss_limit_mb=2048", "-malloc_limit_mb=1024", "-timeout=20", "-max_len=256", "-len_control=0"]
SEED = Path(__file__).parents[1] / "format" / "format1_fresh.tlt"
EXTREMES = [0, 1, -1, 14, 15, 2**31, 2**32, 2**60, 2**64, 1e308, 5e-324, float("nan"), float("inf")]
EXTREMES += [None, True, "", "O", "x", "i4,i4", "complex64", [], {}, [0], [-1], [2**40], [1] * 99, [[]]]


def change_header(data: bytes, source: atheris.FuzzedDataProvider) -> bytes:
    content = json.loads(data[16:4092].rstrip(b"\0"))
    for _ in range(source.ConsumeIntInRange(0, 3)):
        holder = content
        while True:
            key = source.PickValueInList(
                list(holder) if isinstance(holder, dict) else list(range(len(holder)))
            )
            if not (holder[key] and isinstance(holder[key], list | dict) and source.ConsumeBool()):
                break
            holder = holder[key]
        chosen = source.PickValueInList(EXTREMES) if source.ConsumeBool() else source.ConsumeInt(2)
        holder[key] = json.loads(json.dumps(chosen))
    text = json.dumps(content).encode()
    body = (data[:12] + struct.pack("<I", len(text)) + text).ljust(4092, b"\0")
    return 2 * (body + struct.pack("<I", zlib.crc32(body))) + data[8192:]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scene.tlt")

        def use(data: bytes) -> None:
            source = atheris.FuzzedDataProvider(data)
            count = source.ConsumeIntInRange(0, 8)
            words = [
                (source.ConsumeUInt(1), source.ConsumeUInt(1), source.ConsumeUInt(4)) for _ in range(count)
            ]
            path.write_bytes(change_header(forge(SEED, words), source))
            with contextlib.suppress(tcl.TreeletError):
                exercise(path, 30)

        atheris.Setup([sys.argv[0], *CAPS, *sys.argv[1:]], use)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
