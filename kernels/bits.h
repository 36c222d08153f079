/* Small operations of the traversal. A GPU is bound there by the number of instructions, and NVIDIA's compiler
 * spends several on each of these unless they are spelled out. Define TCL_PORTABLE to have the plain forms there too.
 */

#if !defined(__NV_CL_C_VERSION) || defined(TCL_PORTABLE)

/* For sizes from 2**-126 to 2**126. */
TCL_INLINE float tcl_reciprocal(float x) { return 1.0f / x; }
TCL_INLINE float3 tcl_reciprocals(float3 v) { return 1.0f / v; }

/* Return `bits`, and keep the compiler from moving their computation past this point. */
TCL_INLINE ulong tcl_computed_here(ulong bits) { return bits; }

TCL_INLINE bool tcl_has_bits(ulong bits) { return bits; }
TCL_INLINE uint tcl_multiply_add(uint a, uint b, uint c) { return a * b + c; }

/* The bits of `b` where `mask` has ones, and of `a` elsewhere. */
TCL_INLINE uint tcl_blend(uint a, uint b, uint mask) { return (a & ~mask) | (b & mask); }

/* For a shift below 32. */
TCL_INLINE uint tcl_shift_down(ulong bits, uint shift) { return bits >> shift; }

/* Move each bit of a node's mask from position i to i ^ flip. `flip` has both bits of an axis, or neither. */
TCL_INLINE ulong tcl_mirror_mask(ulong mask, uint flip)
{
#define TCL_SWAP(low, width) mask = (mask & low) << width | (mask >> width & low)
    if (flip & 1) TCL_SWAP(0x5555555555555555UL, 1), TCL_SWAP(0x3333333333333333UL, 2);
    if (flip & 4) TCL_SWAP(0x0f0f0f0f0f0f0f0fUL, 4), TCL_SWAP(0x00ff00ff00ff00ffUL, 8);
    if (flip & 16) TCL_SWAP(0x0000ffff0000ffffUL, 16), mask = rotate(mask, 32UL);
    return mask;
}

#else

TCL_INLINE float tcl_reciprocal(float x)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

TCL_INLINE float3 tcl_reciprocals(float3 v)
{
    return (float3)(tcl_reciprocal(v.x), tcl_reciprocal(v.y), tcl_reciprocal(v.z));
}

TCL_INLINE ulong tcl_computed_here(ulong bits)
{
    asm volatile("" : "+l"(bits));
    return bits;
}

TCL_INLINE bool tcl_has_bits(ulong bits)
{
    uint either;
    asm("{.reg .b32 a, b; mov.b64 {a, b}, %1; or.b32 %0, a, b;}" : "=r"(either) : "l"(bits));
    return either;
}

TCL_INLINE uint tcl_multiply_add(uint a, uint b, uint c)
{
    asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

TCL_INLINE uint tcl_blend(uint a, uint b, uint mask)
{
    asm("{.reg .b32 d; xor.b32 d, %0, %1; and.b32 d, d, %2; xor.b32 %0, %0, d;}" : "+r"(a) : "r"(b), "r"(mask));
    return a;
}

TCL_INLINE uint tcl_shift_down(ulong bits, uint shift)
{
    asm("shr.b64 %0, %0, %1;" : "+l"(bits) : "r"(shift));
    return bits;
}

/* It has no branches, which rays of different directions would take in turn. */
TCL_INLINE ulong tcl_mirror_mask(ulong mask, uint flip)
{
    /* Reversing the words flips five bits of a position. Moving nibbles and then bytes sets the upper four right. */
    uint low = mask, high = mask >> 32, rest = flip & 1 ? flip ^ 31 : flip;
    if (flip & 1) asm("brev.b32 %0, %0; brev.b32 %1, %1;" : "+r"(low), "+r"(high));
    uint nibble = rest & 4, bytes = 0x3210 ^ (rest >> 3) * 0x1111, new_low, new_high;
    low = tcl_blend(low << nibble, low >> nibble, 0x0f0f0f0f);
    high = tcl_blend(high << nibble, high >> nibble, 0x0f0f0f0f);
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(new_low) : "r"(low), "r"(high), "r"(bytes));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(new_high) : "r"(high), "r"(low), "r"(bytes));
    return upsample(new_high, new_low);
}

#endif

/* For an exponent from -126 to 127. */
TCL_INLINE float tcl_exp2(int exponent) { return as_float((exponent + 127) << 23); }

/* Three numbers that change at each step of a walk. A CPU's compiler would keep a uint3 in a vector register, and
 * moving its components in and out of that takes longer than the step's arithmetic. */
typedef struct {
    uint x, y, z;
} tcl_triple;

TCL_INLINE tcl_triple tcl_make_triple(uint x, uint y, uint z)
{
    tcl_triple triple = {x, y, z};
    return triple;
}

TCL_INLINE tcl_triple tcl_to_triple(int3 v) { return tcl_make_triple(v.x, v.y, v.z); }
TCL_INLINE int3 tcl_to_vector(tcl_triple v) { return (int3)(v.x, v.y, v.z); }

TCL_INLINE tcl_triple tcl_shift_each_up(tcl_triple v, uint shift)
{
    return tcl_make_triple(v.x << shift, v.y << shift, v.z << shift);
}

TCL_INLINE tcl_triple tcl_shift_each_down(tcl_triple v, uint shift)
{
    return tcl_make_triple(tcl_shift_down(v.x, shift), tcl_shift_down(v.y, shift), tcl_shift_down(v.z, shift));
}

/* Remove the lowest bit that is set, and return its position. */
TCL_INLINE uint tcl_take_lowest(ulong *bits)
{
    ulong below = *bits - 1;
    uint position = popcount(below & ~*bits);
    *bits &= below;
    return position;
}
