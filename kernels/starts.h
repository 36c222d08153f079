/* Passing what a beam has found to its rays, through a buffer. These calls mean the same for a scene and for a world. */

/* 4 bytes for a scene, and 72 for a world. */
typedef struct {
    float t; /* What tcl_beam returns. */
#ifdef TCL_WORLD
    tcl_shortlist shortlist;
#endif
} tcl_start;

/* Trace a beam as tcl_beam does, and store the result. */
TCL_INLINE void tcl_store_start(tcl_task *task, const tcl_ray *middle, float3 width, float3 opening, global tcl_start *start)
{
#ifdef TCL_WORLD
    start->t = tcl_listing_beam(task, middle, width, opening, &start->shortlist);
#else
    start->t = tcl_beam(task, middle, width, opening);
#endif
}

/* Give a ray of that beam its `t_min` and, in a world, the instances to test. */
TCL_INLINE void tcl_use_start(tcl_ray *ray, global const tcl_start *start)
{
    ray->t_min = start->t;
#ifdef TCL_WORLD
    ray->shortlist = &start->shortlist;
#endif
}
