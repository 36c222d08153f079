"""`cast` from CUDA tensors to CUDA tensors. It needs PyTorch with CUDA, and is skipped without."""

import importlib.util

import pyopencl.array

import treeletcl as tcl
from benchmarks.flythrough import landscape_file, over_the_land
from benchmarks.report import Table, median_seconds, publish

SIZE = 4224, 2376


def main(side=14336):
    if (
        not importlib.util.find_spec("torch")
        or not (torch := importlib.import_module("torch")).cuda.is_available()
    ):
        return print("tensors: skipped, since it needs PyTorch with CUDA")
    with tcl.open(landscape_file(side)) as scene:
        scene.preload()
        rays = [array.astype("f4") for array in over_the_land(scene, 1200)[0].rays(SIZE)]
        tensors = [torch.tensor(array, device="cuda") for array in rays]
        on_device = [pyopencl.array.to_device(scene.queue, array) for array in rays]

        def through_the_host():
            hits = scene.cast(*(tensor.cpu() for tensor in tensors))
            return [
                torch.tensor(a, device="cuda")
                for a in (hits.hit, hits.t, hits.voxel, hits.normal, *hits.attributes.values())
            ]

        ways = {
            "CUDA tensors": lambda: scene.cast(*tensors),
            "PyOpenCL arrays": lambda: scene.cast(*on_device),
            "CUDA tensors, by hand through the host": through_the_host,
        }
        table = Table(
            "`cast` of 10 M rays that are on the device",
            "Camera rays in rows, float32, on the resident landscape, until the results are on the device.",
            ["arrays", "M rays a second"],
            [
                [
                    name,
                    len(rays[0])
                    / 1e6
                    / median_seconds(lambda cast=cast: (cast(), torch.cuda.synchronize()), 3),
                ]
                for name, cast in ways.items()
            ],
            summary={"M rays a second": "`cast` of 10 M camera rays that are on the device: M rays/s"},
        )
        return publish("tensors", [table], scene.queue.device)


if __name__ == "__main__":
    main()
