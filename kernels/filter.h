/* A filter as kernel data, so that changing it compiles nothing. treeletcl/tree/selecting.py makes it, and applies the
 * same integer tests on the host.
 */

/* The voxels from `low` to `last` that lie in all the shapes and pass all the tests. The shapes follow, then the
 * tests, then the tests' edges. */
typedef struct {
    long low[3], last[3], shape_count, test_count;
} tcl_filter;

/* A half-space has the voxels v with dot(vector, v) <= bound. A ball has those with |v * scale - vector|^2 <= bound. */
typedef struct {
    long vector[3], bound, scale; /* The scale is 0 for a half-space. */
} tcl_shape;

/* A number passes if an odd count of the sorted edges is at most its bits, taken as unsigned. */
typedef struct {
    long column, offset, size, first_edge, edge_count;
} tcl_test;

typedef enum { TCL_OUTSIDE, TCL_PARTLY, TCL_INSIDE } tcl_cover;

#define TCL_BALL_LIMIT (1L << 30) /* Above every scaled radius. Three squares of it fit a long. */

TCL_INLINE long tcl_long_sum(long3 v) { return v.x + v.y + v.z; }
TCL_INLINE long3 tcl_long3(global const long *numbers) { return (long3)(numbers[0], numbers[1], numbers[2]); }
TCL_INLINE global const tcl_shape *tcl_shapes(global const tcl_filter *where) { return (global const tcl_shape *)(where + 1); }
TCL_INLINE bool tcl_has_tests(global const tcl_filter *where) { return where && where->test_count; }

/* How the filter's shapes cover the voxels from `low` to `last`. Each is convex, so corners decide. */
TCL_INLINE tcl_cover tcl_shapes_cover(global const tcl_filter *where, int3 low, int3 last)
{
    tcl_cover cover = TCL_INSIDE;
    for (int index = 0; index < where->shape_count; index++) {
        global const tcl_shape *shape = tcl_shapes(where) + index;
        long3 vector = tcl_long3(shape->vector), a = convert_long3(low), b = convert_long3(last), least, most;
        if (shape->scale) {
            a = a * shape->scale - vector;
            b = vector - b * shape->scale;
            least = clamp(max(a, b), (long3)0, (long3)TCL_BALL_LIMIT);
            most = min(-min(a, b), (long3)TCL_BALL_LIMIT);
            least *= least;
            most *= most;
        } else {
            least = min(a * vector, b * vector);
            most = max(a * vector, b * vector);
        }
        if (tcl_long_sum(least) > shape->bound) return TCL_OUTSIDE;
        if (tcl_long_sum(most) > shape->bound) cover = TCL_PARTLY;
    }
    return cover;
}

/* Whether a value, as tcl_find_value gives it, passes the filter's tests. */
TCL_INLINE bool tcl_passes(global const tcl_filter *where, global const uchar *value, tcl_stored stored)
{
    global const tcl_test *test = (global const tcl_test *)(tcl_shapes(where) + where->shape_count);
    global const ulong *edges = (global const ulong *)(test + where->test_count);
    for (int left = where->test_count; left; left--, test++) {
        uint size = min((uint)test->size, 4u), below = 0;
        ulong bits = 0;
        for (uint word = 0; 4 * word < test->size; word++)
            bits |= (ulong)tcl_read_column(value, stored, test->column + word, test->offset + 4 * word, size, 8 * size, false)
                    << 32 * word;
        for (uint above = test->edge_count; below < above;) {
            uint middle = (below + above) / 2;
            if (edges[test->first_edge + middle] <= bits) below = middle + 1;
            else above = middle;
        }
        if (!(below & 1)) return false;
    }
    return true;
}
