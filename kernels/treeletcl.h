/* The header for kernels that trace a scene. docs/kernels.md is its manual.
 *
 * Kernels work in tree space: the unit is one voxel, and every voxel has coordinates from 0 up.
 */

#include "scene.h" /* Made by the host for each scene, as is attributes.h. */
#include "task.h"
#include "trace.h"
#include "beam.h"
#include "world.h"
#include "attributes.h"
