"""A scene as a client of the page cache: its links as the page table, and rays that wait for treelets.

`streamer` owns the cache and runs frames. `table` is the page table, and `feedback` its device buffer.
`launcher` repeats a kernel until no item waits. `rooting` follows edits. The figures are beside the code::

    cache/__init__.py   a page's states, from a kernel's vote to resident
    kernels/links.cl    a link's bits on the device
    kernels/task.h      how an item waits and resumes
"""
