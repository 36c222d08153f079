/* Copy an array with any strides into a contiguous one. Axes are listed last first, and strides count words. */
kernel void gather_strided(global Word *dense, global const Word *source, long start, long8 sides, long8 strides)
{
    long side[8], stride[8], rest = get_global_id(0), index = start;
    vstore8(sides, 0, side);
    vstore8(strides, 0, stride);
    for (int axis = 0; axis < 8 && rest; axis++) {
        index += rest % side[axis] * stride[axis];
        rest /= side[axis];
    }
    dense[get_global_id(0)] = source[index];
}
