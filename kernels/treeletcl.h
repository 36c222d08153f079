/* The header for kernels that trace a scene or a world. docs/kernels.md is its manual.
 *
 * Kernels work in tree space: the unit is one voxel, and every voxel has coordinates from 0 up. A node of level n spans
 * 4**n voxels an axis, in 4 x 4 x 4 cells. A voxel is level 0, and a leaf is a node of level 1.
 *
 * To follow a ray, read these in order:
 *
 *     nodes.h    from a node's cell to its child, through a link that may be missing
 *     walk.h     a depth-first walk, nearest cell first
 *     line.h     which cells of a node the ray crosses
 *     ray.h      a ray, and where its search starts
 *     trace.h    the loop that joins those. It stops at the first hit, or *marches* on from hit to hit (leaf.h)
 *     search.h   reporting a cell, and the cursor at which a search resumes
 *     task.h     requesting a treelet, waiting for it, and being run again
 *     beam.h     one walk for a tile of rays, which tells them where to start
 *
 * The host generates two headers for each scene, in treeletcl/streaming/interface.py. scene.h has the structs tcl_scene,
 * tcl_feedback, tcl_request and tcl_waiter, and the constants of treeletcl/tree/layout.py. attributes.h has the
 * tcl_get_ functions. TCL_WORLD is defined for a world of instances (instances.h).
 */

#include "scene.h"
#include "task.h"
#include "bits.h"
#include "nodes.h"
#include "values.h"
#include "walk.h"
#include "filter.h"
#include "line.h"
#ifdef TCL_WORLD
#include "instance.h"
#endif
#include "search.h"
#include "leaf.h"
#include "ray.h"
#include "trace.h"
#include "nearby.h"
#include "nearest.h"
#include "beam.h"
#include "coordinates.h"
#ifdef TCL_WORLD
#include "top.h"
#include "instances.h"
#endif
#include "hits.h"
#include "starts.h"
#include "attributes.h"

/* Intel's CPU runtime would run 16 rays in lockstep, which is up to twice as slow as one at a time. */
#ifdef cl_intel_vec_len_hint
#define __kernel __attribute__((intel_vec_len_hint(1))) __kernel
#define kernel __kernel
#endif
