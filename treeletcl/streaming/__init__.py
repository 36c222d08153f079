"""A scene as a client of the page cache: its links as the page table, and rays that wait for treelets."""
