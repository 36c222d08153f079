/* The header for kernels that use the pages of a PageCache. docs/cache.md is its manual.
 *
 * The page table has one word a page. Kernels add votes; the host makes all other changes, between kernels.
 *
 *                bit 31   bits 30-0
 *     resident   |  1  |  slot                                    |
 *     missing    |  0  |  votes since the host last took requests |
 *
 *     requests   | count, highest bad page | page, votes | page, votes | ...
 *
 * The work-item whose vote raises a word from 0 appends the page to the requests, so each is listed once.
 * collect_votes (pages.cl) later moves the votes there. treeletcl/cache/__init__.py has the states that follow.
 */

#include "streams.h" /* Made by the host for each cache: tcl_row_NAME(&cache, slot), and the constants below. */

#define TCL_ENOUGH_VOTES 65536u /* Voting stops here, to limit contention on one word. */
#define TCL_STREAM_MEMBER(index) global uchar *stream_##index;
#define TCL_STREAM_PARAM(index) , global uchar *tcl_stream_##index
#define TCL_STREAM_VALUE(index) , tcl_stream_##index

typedef struct {
    global uint *words;
    global uint2 *requests;
    uint page_count, request_capacity;
    global uint *stamps;
    uint now;
    TCL_EACH_STREAM(TCL_STREAM_MEMBER)
} tcl_cache;

/* The first parameters of every kernel. */
#define TCL_CACHE_PARAMS                                                                             \
    global uint *tcl_words_, global uint2 *tcl_requests_, uint tcl_page_count_, uint tcl_capacity_,  \
        global uint *tcl_stamps_, uint tcl_now_, uint tcl_item_count_ TCL_EACH_STREAM(TCL_STREAM_PARAM)

/* The first statement of every kernel. It declares `cache`, or returns in a work-item beyond the count. */
#define TCL_CACHE_BEGIN(cache)                                                                       \
    tcl_cache cache = {tcl_words_, tcl_requests_, tcl_page_count_, tcl_capacity_, tcl_stamps_,       \
                       tcl_now_ TCL_EACH_STREAM(TCL_STREAM_VALUE)};                                  \
    if (get_global_id(0) >= tcl_item_count_) return

/* Return the slot of a resident page, and stamp it as used. Return -1 for any other page. */
static inline int tcl_find_page(const tcl_cache *cache, uint page)
{
    uint word = page < cache->page_count ? cache->words[page] : 0, slot = word & ~TCL_RESIDENT;
    if (word < TCL_RESIDENT) return -1;
    if (cache->stamps[slot] != cache->now) cache->stamps[slot] = cache->now;
    return slot;
}

/* Vote 1 to 256 times for loading a page. The pages with the most votes load first. */
static inline void tcl_request_page(const tcl_cache *cache, uint page, uint votes)
{
    global uint *counters = (global uint *)cache->requests;
    if (page >= cache->page_count) {
        atomic_max(counters + 1, page);
        return;
    }
    /* A resident page's word exceeds TCL_ENOUGH_VOTES too. atomic_add returns 0 only to the first voter. */
    global uint *word = cache->words + page;
    if (*word >= TCL_ENOUGH_VOTES || atomic_add(word, clamp(votes, 1u, 256u))) return;
    uint index = atomic_inc(counters);
    if (index < cache->request_capacity) cache->requests[1 + index].x = page;
    else atomic_xchg(word, 0u); /* The list is full. Clear the votes, so that the page can be listed later. */
}

/* Return the slot of a page, or request the page and return -1. */
static inline int tcl_page(const tcl_cache *cache, uint page)
{
    int slot = tcl_find_page(cache, page);
    if (slot < 0) tcl_request_page(cache, page, 1);
    return slot;
}
