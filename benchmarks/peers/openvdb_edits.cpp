// The peer of editing.py: an edit in OpenVDB, and the conversion to NanoVDB that a GPU needs to see it.
// Usage: openvdb_edits VOXELS SPOTS, both files of int32 triples. Prints three medians, in seconds.
#include <openvdb/openvdb.h>
#include <nanovdb/util/OpenToNanoVDB.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <vector>

using openvdb::Coord;

template <class Work> double median_seconds(size_t count, Work work) {
    std::vector<double> times;
    for (size_t i = 0; i < count; ++i) {
        auto start = std::chrono::steady_clock::now();
        work(i);
        times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());
    return times[count / 2];
}

template <class Take> void read_triples(const char *path, Take take) {
    std::ifstream file(path, std::ios::binary);
    for (Coord at; file.read(reinterpret_cast<char *>(at.data()), sizeof at);) take(at);
}

int main(int, char **arguments) {
    openvdb::initialize();
    auto grid = openvdb::Int32Grid::create();
    auto voxels = grid->getAccessor();
    read_triples(arguments[1], [&](Coord at) {
        voxels.setValue(at, (at[0] * 7 & 255) | (at[1] * 5 & 255) << 8 | (at[2] * 3 & 255) << 16);
    });
    std::vector<Coord> spots;
    read_triples(arguments[2], [&](Coord at) { spots.push_back(at); });

    double convert = median_seconds(3, [&](size_t) {
        nanovdb::openToNanoVDB(*grid, nanovdb::StatsMode::BBox, nanovdb::ChecksumMode::Disable);
    });
    double voxel = median_seconds(spots.size(), [&](size_t i) { voxels.setValue(spots[i].offsetBy(0, 0, 1), 1); });
    double sphere = median_seconds(spots.size(), [&](size_t i) {
        const int radius = 32;
        for (int x = -radius; x <= radius; ++x)
            for (int y = -radius; y <= radius; ++y) {
                int rest = radius * radius - x * x - y * y;
                for (int reach = rest < 0 ? -1 : int(std::sqrt(rest)), z = -reach; z <= reach; ++z)
                    voxels.setValue(spots[i].offsetBy(x, y, z), 1);
            }
    });
    std::printf("%g %g %g\n", voxel, sphere, convert);
}
