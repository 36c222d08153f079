// A peer of benchmarks/building.py: NanoVDB's GridBuilder, from voxels to a grid in memory.
// It gets one 32-bit value a voxel, and computes neither statistics nor a checksum.

#include <nanovdb/util/GridBuilder.h>

extern "C" long build(const int *coords, const unsigned *values, long count)
{
    nanovdb::GridBuilder<uint32_t> builder(0);
    builder.setStats(nanovdb::StatsMode::Disable);
    builder.setChecksum(nanovdb::ChecksumMode::Disable);
    auto accessor = builder.getAccessor();
    for (long i = 0; i < count; i++)
        accessor.setValue({coords[3 * i], coords[3 * i + 1], coords[3 * i + 2]}, values[i]);
    return builder.getHandle().size();
}
