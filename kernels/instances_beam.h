/* Beams in a world (see beam.h). Besides a start, a beam gives its rays a shortlist of the instances that it meets. */

/* A beam goes into up to TCL_BEAM_INSTANCES instances of at least this depth. It stops at the boxes of all others. */
#define TCL_BEAM_INSTANCES 3
#define TCL_BEAM_DEPTH 4

/* tcl_beam within one instance. Returns 0 if it can't tell. */
TCL_INLINE float tcl_instance_beam(const tcl_task *task, int ordinal, const tcl_ray *middle, float3 width, float3 opening)
{
    tcl_task inner = tcl_inner_task(task, ordinal);
    tcl_inner_ray own;
    if (!tcl_take_inside(&inner, middle, &own) || own.skipped || !tcl_find_root(&inner)) return 0.0f;
    width = tcl_inward_bound(inner.instance, width) * (1 + TCL_SLACK);
    opening = tcl_inward_bound(inner.instance, opening) * ((1 + TCL_SLACK) / own.rate);
    return tcl_outer_time(&own, tcl_beam(&inner, &own.ray, width, opening));
}

/* As tcl_beam. Unless `list` is null, also fill it in for the beam's rays. */
TCL_INLINE float tcl_listing_beam(tcl_task *task, const tcl_ray *middle, float3 width, float3 opening,
                                  global tcl_shortlist *list)
{
    if (TCL_ONE_INSTANCE) return tcl_instance_beam(task, 0, middle, width, opening);
    float3 wider = opening + TCL_SLACK * tcl_greatest(fabs(middle->direction));
    tcl_sweep sweep = tcl_beam_sweep(tcl_rounded(middle->origin), middle->direction, width, wider);

    /* Insertion-sort the instances by their entry times. The one after the shortlist tells how far that list holds. */
    tcl_candidate nearest[TCL_SHORTLIST_LENGTH + 1];
    for (int index = 0; index <= TCL_SHORTLIST_LENGTH; index++) nearest[index] = (int2)(0, as_int(INFINITY));
    float beyond = INFINITY;
    TCL_TOP(top);
    tcl_push_root(task, &top);
    /* Times equal to `beyond` are cut off too, or a beam from inside many boxes would visit them all. */
    while (beyond > 0 && top.stack_count && tcl_refill(task, &top, &sweep, 0.0f, beyond)) {
        while (top.head < top.tail) {
            tcl_candidate found = (int2)(~top.queue[top.head++], 0);
            if (found.x == (int)TCL_EMPTY_WORLD) continue;
            found.y = as_int(tcl_instance_entry(task->instances + ~found.x, middle, true, width, wider, 0.0f, beyond));
            for (int index = 0; index <= TCL_SHORTLIST_LENGTH; index++) {
                tcl_candidate other = nearest[index];
                if (tcl_time_of(found) < tcl_time_of(other)) nearest[index] = found, found = other;
            }
            beyond = tcl_time_of(nearest[TCL_SHORTLIST_LENGTH]);
        }
    }
    for (int index = 0; index < TCL_SHORTLIST_LENGTH; index++) top.stack[index] = nearest[index];

    float start = beyond;
    int count = 0;
    for (int index = 0, entered = 0; index < TCL_SHORTLIST_LENGTH; index++) {
        tcl_candidate found = top.stack[index];
        float entry = tcl_time_of(found);
        if (entry == INFINITY) continue;
        if (task->instances[~found.x].low.w >= TCL_BEAM_DEPTH && entered++ < TCL_BEAM_INSTANCES)
            entry = fmax(entry, tcl_instance_beam(task, ~found.x, middle, width, opening));
        if (list && entry != INFINITY) list->rows[count++] = (int2)(found.x, as_int(entry));
        start = fmin(start, entry);
    }
    for (; list && count <= TCL_SHORTLIST_LENGTH; count++) list->rows[count] = (int2)(0, as_int(beyond));
    return start;
}
