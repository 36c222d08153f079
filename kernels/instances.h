/* Rays in a world. The names of a scene's searches are redefined as the world's, so the same kernels serve both. */

#include "instance_ray.h"
#include "instances_search.h"
#include "instances_march.h"
#include "instances_beam.h"

#define tcl_march tcl_world_march
#define tcl_begin_march tcl_begin_world_march
#define tcl_entered_voxel(march, hit) (hit)->entered
#define tcl_next tcl_world_next
#define tcl_next_in_leaf tcl_world_next_in_leaf
#define tcl_trace(task, ray, need, hit) tcl_search_world(task, ray, TCL_NEAREST, false, need, hit)
#define tcl_occluded tcl_world_occluded
#define tcl_beam(task, middle, width, opening) tcl_listing_beam(task, middle, width, opening, 0)
#define tcl_voxel_index(task, voxel) (convert_long3(voxel) + tcl_long3(tcl_model_of(task, (task)->instance)->index))
/* These need a single grid of voxels. Their names make the compiler's error say so. */
#define tcl_lookup tcl_lookup_takes_a_scene_and_not_a_world
#define tcl_begin_visit TCL_VISIT_takes_a_scene_and_not_a_world

/* For attributes.h, where another scene has an attribute as float64: convert a number to the bits of that type. */
TCL_INLINE ulong tcl_whole_as_double(ulong size, bool is_negative)
{
    return size ? tcl_integer_to_double(size, 0) | (ulong)is_negative << 63 : 0;
}

TCL_INLINE ulong tcl_float_as_double(float value)
{
    return isnan(value) ? TCL_DOUBLE_INFINITY | 1UL << 51 : tcl_to_double(fabs(value), 0) | (ulong)(value < 0) << 63;
}
