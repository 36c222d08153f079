/* One item of work, such as a ray, and how it talks to the host: it stamps the treelets that it enters, requests
 * those that are missing, and waits for them.
 *
 * A kernel cannot block, so waiting means returning and being run again (streaming/launcher.py):
 *
 *     pass 1, all items     item 7 meets a missing link: tcl_request_link votes for it, and tcl_wait
 *          |                appends {item 7, stage, link, level, cursor} to `waiters`. The kernel returns.
 *          v
 *     host                  loads the deepest requests, links them, and passes `waiters` back as `woken`
 *          |
 *          v
 *     pass 2, waiters only  tcl_begin restores item, stage and cursor from woken[global id].
 *                           link still missing: vote again, stay in the list, and return at once
 *                           otherwise:          run the kernel from its top with `resumed` set
 *
 * No stack is saved, since treelets may have changed slots meanwhile. `cursor` is the voxel where the search stopped:
 * it descends from the root again, and skips all cells before that one. `stage` lets a kernel skip the searches that
 * it has finished. The passes end when no item waits.
 */

typedef struct {
    uint item;  /* Which item this is. It differs from the global id once items have waited. */
    uint stage; /* For the kernel's own use: 0 at first, and kept while the item waits. */
    bool resumed; /* Whether the item has waited, and the next search resumes at `cursor`. */
    int3 cursor;
    uint weight; /* How much this item's requests count in a frame, from 1 to 16. */
    tcl_scene scene;
    global const ulong *crossings;
    global uint4 *quads;
    global tcl_feedback *feedback;
    global uint *stamps;
    global tcl_request *requests;
    global tcl_waiter *waiters;
#ifdef TCL_WORLD
    global const tcl_waiter *woken;
    global const tcl_model *models;
    global const tcl_instance *instances;
    global const float4 *top_nodes;
    global const tcl_instance *instance; /* The one that is being searched, or else the one that was hit last. */
    uint value_bytes;                    /* Of the one that is being searched. */
    tcl_waiter progress;                 /* Its members for worlds are kept while the item waits. */
#endif
} tcl_task;

#ifdef TCL_WORLD
#define TCL_WORLD_PARAMS                                                                                     \
    , global const tcl_model *restrict tcl_models_, global const tcl_instance *restrict tcl_instances_,      \
        global const float4 *restrict tcl_top_nodes_
#define TCL_BEGIN_WORLD(task)                                                                                \
    task.woken = tcl_woken_, task.models = tcl_models_;                                                      \
    task.instance = task.instances = tcl_instances_, task.top_nodes = tcl_top_nodes_
#else
#define TCL_WORLD_PARAMS
#define TCL_BEGIN_WORLD(task)
#endif

/* The first parameters of every kernel. */
#define TCL_PARAMS                                                                                   \
    tcl_scene tcl_scene_, global const ulong *restrict tcl_crossings_, global uint4 *tcl_quads_,     \
        global tcl_feedback *tcl_feedback_, global uint *tcl_stamps_,                                \
        global const tcl_waiter *tcl_woken_, global tcl_waiter *tcl_waiters_ TCL_WORLD_PARAMS

/* The first statement of every kernel. It declares `task`, or returns where there is nothing to do. */
#define TCL_BEGIN(task)                                                                              \
    tcl_task task;                                                                                   \
    task.scene = tcl_scene_;                                                                         \
    task.crossings = tcl_crossings_;                                                                 \
    task.quads = tcl_quads_;                                                                         \
    task.feedback = tcl_feedback_;                                                                   \
    task.stamps = tcl_stamps_;                                                                       \
    task.requests = TCL_REQUESTS(tcl_feedback_);                                                     \
    task.waiters = tcl_waiters_;                                                                     \
    TCL_BEGIN_WORLD(task);                                                                           \
    if (!tcl_begin(&task, tcl_woken_)) return

/* Everything is inlined, so that options fold away and the task stays in registers. */
#define TCL_INLINE static inline __attribute__((always_inline))

/* Record that this pass used a slot. Its block of slots is stamped too, so that collect_requests can skip the
 * unused blocks when it counts. */
TCL_INLINE void tcl_stamp(tcl_task *task, uint slot)
{
#ifndef TCL_WORLD
    if (slot == task->scene.root >> task->scene.quad_shift) return; /* The host counts the root as used. */
#endif
    task->stamps[slot] = task->scene.stamp;
    TCL_BLOCK_STAMPS(task->feedback, task->scene.request_capacity)[slot / TCL_BLOCK_SLOTS] = task->scene.stamp;
}

#define TCL_ENOUGH_VOTES 4096u /* Voting stops here, to limit contention on one word. */

/* Vote for the treelet of `level` behind the missing link at address `link`. The votes are counted in the link
 * (links.cl), and only the first voter appends a request. */
TCL_INLINE void tcl_request_link(tcl_task *task, uint link, uint level)
{
    global uint *target = (global uint *)(task->quads + link);
    uint votes = *target & TCL_VOTES, reserve = task->scene.request_capacity + level;
    if (votes >= (task->scene.approximate ? TCL_ENOUGH_VOTES : 1)) return; /* Exact calls need one vote. */
    if (!votes && task->requests[reserve].link) return; /* The list is full, and this level's reserve too. */
    if (atomic_add(target, clamp(task->weight, 1u, 16u)) & TCL_VOTES) return;
    uint index = atomic_inc(&task->feedback->request_count);
    if (index >= task->scene.request_capacity) {
        /* The list is full. Clear the votes, so that the link can be listed later. Each level has one reserve
         * request after the list, because progress depends on the deepest request being served. */
        atomic_and(target, ~TCL_VOTES);
        index = reserve;
    }
    atomic_xchg(&task->requests[index].link, link);
    atomic_xchg(&task->requests[index].level, level);
}

#define TCL_DONE UINT_MAX /* In a waiter's `level`: the row is dead. */

/* Return the item's row of `waiters`. Appending compacts the list, but makes all items contend for one counter. So
 * most passes of a long list are `in_place`: items keep their rows, and `waiter_count` is only a flag. */
TCL_INLINE global tcl_waiter *tcl_waiter_row(tcl_task *task)
{
    if (!task->scene.in_place)
        return task->waiters + min(atomic_inc(&task->feedback->waiter_count), task->scene.item_count - 1);
    if (!task->feedback->waiter_count) atomic_or(&task->feedback->waiter_count, 1u);
    return task->waiters + get_global_id(0);
}

/* Have the host run this item again: once `link` is resident, or in the next pass if `link` is 0. `advanced` says
 * that the item got further than last time; the host raises an error if none does for many passes. */
TCL_INLINE void tcl_wait(tcl_task *task, int3 cursor, uint link, uint level, bool advanced)
{
    tcl_waiter waiter;
#ifdef TCL_WORLD
    waiter = task->progress;
#endif
    waiter.item = task->item, waiter.stage = task->stage, waiter.link = link, waiter.level = level;
    waiter.cursor[0] = cursor.x, waiter.cursor[1] = cursor.y, waiter.cursor[2] = cursor.z;
    *tcl_waiter_row(task) = waiter;
    if (advanced && !task->feedback->advanced) atomic_or(&task->feedback->advanced, 1u);
}

/* Tell the host that this item's input is bad. The maximum of the complements gives the lowest such item. */
TCL_INLINE void tcl_reject(tcl_task *task)
{
    atomic_max(&task->feedback->rejected, ~task->item);
}

/* Start or resume an item. Returns false if this work-item has nothing to do in this pass. */
TCL_INLINE bool tcl_begin(tcl_task *task, global const tcl_waiter *woken)
{
    uint id = get_global_id(0);
    if (id >= task->scene.item_count) return false;
    task->item = id;
    task->stage = 0;
    task->weight = 1;
    task->cursor = (int3)0;
    task->resumed = task->scene.resuming;
#ifdef TCL_WORLD
    tcl_waiter none = {0};
    task->progress = task->resumed ? woken[id] : none;
#endif
    if (!task->resumed) return true;

    tcl_waiter waiter = woken[id];
    if (waiter.level == TCL_DONE) return false;
    task->item = waiter.item;
    task->stage = waiter.stage;
    task->cursor = (int3)(waiter.cursor[0], waiter.cursor[1], waiter.cursor[2]);
    /* Most items wait for several passes, so skip the descent while the link is missing. The saved address means nothing
     * if the link's own treelet was evicted. Between passes the host refills each slot that it empties, so that shows as
     * a header with this pass's stamp (links.cl). */
    bool is_same_treelet = task->quads[waiter.link & ~task->scene.quad_mask].w != task->scene.stamp;
    if (!waiter.link || !is_same_treelet || !(task->quads[waiter.link].x & TCL_MISSING)) {
        if (task->scene.in_place) task->waiters[id].level = TCL_DONE; /* Unless it waits again. */
        return true;
    }
    tcl_request_link(task, waiter.link, waiter.level);
    global tcl_waiter *row = tcl_waiter_row(task);
    if (!task->scene.in_place) *row = waiter;
    return false;
}
