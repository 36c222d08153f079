// The peer of benchmarks/rays.py: NanoVDB's firstActive, on CUDA when built with nvcc and else on OpenMP.
// The grid has 4-bit values, the most compact that this version builds; rays read only its topology.
// With MARCH it is the peer of benchmarks/searches.py instead: a sum of float values times lengths, by the same HDDA.

#include <chrono>
#include <cmath>
#include <type_traits>
#include <nanovdb/util/GridBuilder.h>
#include <nanovdb/util/HDDA.h>
#include <nanovdb/util/Ray.h>

using Value = std::conditional_t<MARCH, float, nanovdb::Fp4>;
using Grid = nanovdb::NanoGrid<Value>;
using Handle = nanovdb::GridHandle<nanovdb::HostBuffer>;

__hostdev__ inline float trace(const Grid *grid, const float *origin, const float *direction)
{
    auto accessor = grid->getAccessor();
    nanovdb::Ray<float> ray({origin[0], origin[1], origin[2]}, {direction[0], direction[1], direction[2]});
#if MARCH
    if (!ray.clip(grid->indexBBox())) return 0;
    nanovdb::HDDA<nanovdb::Ray<float>> steps(ray, 1);
    float sum = 0;
    do {
        auto voxel = nanovdb::RoundDown<nanovdb::Coord>(ray(steps.time() + 1e-3f));
        steps.update(ray, accessor.getDim(voxel, ray));
        float length = steps.next() - steps.time();
        if (steps.dim() == 1 && length > 0) sum += accessor.getValue(steps.voxel()) * length;
    } while (sum < INFINITY && steps.step());
    return sum;
#else
    nanovdb::Coord voxel;
    float t;
    return nanovdb::firstActive(ray, accessor, voxel, t) ? t : INFINITY;
#endif
}

extern "C" Handle *build(const int *coords, const float *values, long count)
{
    nanovdb::GridBuilder<float, Value> builder(0.0f);
    auto accessor = builder.getAccessor();
    for (long i = 0; i < count; i++) accessor.setValue({coords[3 * i], coords[3 * i + 1], coords[3 * i + 2]}, values[i]);
    return new Handle(builder.getHandle());
}

extern "C" void release(Handle *handle) { delete handle; }

#ifdef __CUDACC__

__global__ void trace_all(const Grid *grid, const float *origins, const float *directions, float *times, long count)
{
    long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i < count) times[i] = trace(grid, origins + 3 * i, directions + 3 * i);
}

template <typename T> static T *upload(const void *host, size_t size)
{
    void *device;
    cudaMalloc(&device, size);
    cudaMemcpy(device, host, size, cudaMemcpyHostToDevice);
    return static_cast<T *>(device);
}

// Returns the seconds of the fastest run, over several block sizes.
extern "C" double run(Handle *handle, const float *origins, const float *directions, float *times, long count,
                      int repeats)
{
    auto *grid = upload<Grid>(handle->data(), handle->size());
    float *from = upload<float>(origins, 12 * count), *along = upload<float>(directions, 12 * count);
    float *results = upload<float>(times, 4 * count), best = INFINITY, milliseconds;
    cudaEvent_t start, stop;
    cudaEventCreate(&start);
    cudaEventCreate(&stop);
    for (int block : {32, 64, 128, 256})
        for (int repeat = 0; repeat < repeats; repeat++) {
            cudaEventRecord(start);
            trace_all<<<(count + block - 1) / block, block>>>(grid, from, along, results, count);
            cudaEventRecord(stop);
            cudaEventSynchronize(stop);
            cudaEventElapsedTime(&milliseconds, start, stop);
            best = std::fmin(best, milliseconds);
        }
    cudaMemcpy(times, results, 4 * count, cudaMemcpyDeviceToHost);
    for (void *memory : {(void *)grid, (void *)from, (void *)along, (void *)results}) cudaFree(memory);
    return cudaGetLastError() == cudaSuccess ? best / 1000 : NAN;
}

#else

// Returns the seconds of the fastest run.
extern "C" double run(Handle *handle, const float *origins, const float *directions, float *times, long count,
                      int repeats)
{
    const Grid *grid = handle->grid<Value>();
    double best = INFINITY;
    for (int repeat = 0; repeat < repeats; repeat++) {
        auto start = std::chrono::steady_clock::now();
#pragma omp parallel for schedule(dynamic, 1024)
        for (long i = 0; i < count; i++) times[i] = trace(grid, origins + 3 * i, directions + 3 * i);
        best = std::fmin(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
}

#endif
