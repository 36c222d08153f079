"""Getting the `Store` of a path, a URL or an open scene."""

from abc import ABC, abstractmethod

from treeletcl.files.addresses import Address, AnyLocation, as_location
from treeletcl.tree.store import Store


class HasStore(ABC):
    """An open `Scene`, as the layers below it see one."""

    @abstractmethod
    def _snapshot(self) -> Store:
        """Return the present state without waiting. No edit, save or compaction changes it."""


def open_store(where: AnyLocation) -> Store:
    """Open a scene for reading, on a disk or on a server."""
    if isinstance(location := as_location(where), Address):
        from treeletcl.tree.remote_store import RemoteStore

        return RemoteStore(location)
    return Store(location)
