"""``treeletcl devices``."""

import warnings
from dataclasses import asdict

from treeletcl.cli.common import command, json_option, print_json
from treeletcl.display.sizes import format_size


@command("treeletcl devices", "PYOPENCL_CTX=1:0 treeletcl devices")
@json_option
def devices(as_json: bool) -> None:
    """Show the OpenCL devices, which one is chosen, and why any is unusable."""
    from treeletcl.opencl.runtimes import load_failures
    from treeletcl.scene.selection import list_devices, tracing_queue

    found = list_devices()
    if as_json:
        print_json([asdict(device) for device in found])
    else:
        for device in found:
            state = (
                "chosen" if device.chosen else f"unusable: {device.problem}" if device.problem else "usable"
            )
            print(f"{'*' if device.chosen else ' '} {device.name} ({state})")
            print(
                f"    {device.kind}, {format_size(device.memory_bytes)}, {device.platform}; "
                f"select with PYOPENCL_CTX={device.selector}"
            )
    tracing_queue()  # With no usable device this fails, and says what to install.
    for failure in load_failures():
        warnings.warn(failure, stacklevel=1)
