/* The header for kernels that trace a scene or a world. docs/kernels.md is its manual.
 *
 * Kernels work in tree space: the unit is one voxel, and every voxel has coordinates from 0 up.
 */

#include "scene.h" /* Made by the host for each scene, as is attributes.h. */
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
#include "world.h"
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
