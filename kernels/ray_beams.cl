/* Beams for the rays of `cast` and `occluded`. scene/beams.py is the host.
 *
 * The rays are taken as an image, `width` a row, and each 8 x 8 tile of it gets one beam. Nothing is assumed about
 * them: a tile whose rays part widely, or that has a bad ray, gets a start of 0.
 */

#include "ray_queries.h"

#define MOST_OPENING 0.125f /* Between a tile's directions, whose longest component is 1 to 2. */
#define MOST_WIDTH 1024.0f  /* Between its origins, in voxels. Rounding there is well within the beam's margin. */

/* An item is a tile. Its start is the tree time before which none of its rays hits, for directions as given. */
kernel void find_beam_starts(TCL_PARAMS, global const first_number *origins, global const second_number *directions,
                             uint origin_step, uint direction_step, uint count, uint width, global float *starts)
{
    TCL_BEGIN(task);
    uint left = task.item % tiles_across(width) * TILE, columns = min(width - left, TILE);
    ulong first = (ulong)(task.item / tiles_across(width)) * TILE * width + left;
    starts[task.item] = 0.0f;
    if (first >= count) return;

    /* Bound the directions, and the origins, which count from the first ray's voxel. */
    global const first_number *first_origin = origins + first * origin_step;
    tcl_real from[3] = REALS(first_real, first_origin);
    tcl_point corner, point;
    int exponent;
    load_direction(directions + first * direction_step, &exponent);
    if (abs(exponent) >= USUAL_EXPONENT || !tcl_to_tree(&task, from, &corner) || !tcl_is_near(&task, corner.voxel)) return;
    float3 low = corner.offset, high = low, least = FLT_MAX, most = -FLT_MAX;
    float3 sum = 0.0f; /* It shows a NaN, which min and max may drop. */
    float scale = tcl_exp2(-exponent);
    for (ulong row = first; row < min(first + TILE * width, (ulong)count); row += width) {
        for (ulong ray = row; ray < min(row + columns, (ulong)count); ray++) {
            float3 direction = rounded_direction(directions + ray * direction_step) * scale;
            least = min(least, direction), most = max(most, direction), sum += direction;

            global const first_number *origin = origins + ray * origin_step;
            if (origin[0] == first_origin[0] && origin[1] == first_origin[1] && origin[2] == first_origin[2]) continue;
            tcl_real other[3] = REALS(first_real, origin);
            if (!tcl_to_tree(&task, other, &point) || !tcl_is_near(&task, point.voxel)) return;
            float3 offset = convert_float3(point.voxel - corner.voxel) + point.offset;
            low = min(low, offset), high = max(high, offset);
            if (tcl_greatest(most - least) > MOST_OPENING) return;
        }
        if (!isfinite(sum.x + sum.y + sum.z) || tcl_greatest(most - least) > MOST_OPENING) return;
    }
    if (tcl_greatest(high - low) > MOST_WIDTH) return;
    tcl_ray middle = tcl_make_ray(tcl_point_at(corner.voxel, (low + high) / 2), (least + most) / 2);
    starts[task.item] = tcl_beam(&task, &middle, (high - low) / 2, (most - least) / 2) * scale;
}
