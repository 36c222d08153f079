"""Which page is in which slot: requests, background reads, pins, eviction and budgets. Knows no voxels.

Kernels find pages through a page table. A missing page's entry counts votes, and the kernel that casts the
first one appends the page to a request list. From there a page goes through these states::

    MISSING <-----------------------------------------------------------------------+
       | a kernel votes (pagecache.h, task.h)                                       |
       v                                                                            |
    REQUESTED   in the device's request list                                        |
       | PageTable.take_requests reads the list and clears the votes                |
       v                                                                            |
    WANTED      on the host, most urgent first ---- no room to read it now -------->+
       |                    |                                                       |
       | frames: fetch      | exact calls: load                                     |
       v                    |                                                       |
    IN FLIGHT               |  a thread reads it into staging memory; no slot yet   |
       | upload_finished ---|---- failed, invalidated, or its parent is gone ------>+
       v                    v                                                       |
    ADMITTED    victims are evicted, it gets a slot, and its upload is enqueued     |
       | PageTable.change; a scene's treelet must also pass its checksum (links.cl) |
       v                                                                            |
    RESIDENT    kernels find it, and stamp its slot ---- evicted or dropped ------->+

Forgetting a request is always safe, since a kernel that still needs the page votes again. `load` admits first
and then reads straight into the upload, waiting for the source. A frame never waits, and reads before it
admits, so that a slow or failed read evicts nothing. `update` keeps the wanted pages that must wait in a
`Backlog`.

Eviction goes by a clock, `PageCache.now`. A kernel stores the time in the stamp of each slot that it uses,
and the host reads stamps only when it needs victims. It reads a sample of the pool's, and a policy ranks
those slots: by default, the least recently used go first. A slot with a *hold*, such as a pin or a resident
child, is never a victim. Uploads between frames also spare all that the last frame used, so a view that is
too large for the pool stops loading instead of thrashing.

Read `cache` first. `reader` has the threads, `admission` the step from wanted to resident, and `residents`
the choice of victims. `table` is the page table's interface: see `flat` and ``streaming/table.py``.
"""
