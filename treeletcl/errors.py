"""Errors about files, devices and pools. A bad argument raises ValueError or TypeError instead."""


class TreeletError(Exception):
    """The base of every error about a file, a device or a pool."""


class DeviceError(TreeletError):
    """No OpenCL device works, or the device cannot do what was asked."""


class PoolError(TreeletError):
    """A slot pool was misused, is exhausted, or cannot be allocated."""


class SceneError(TreeletError):
    """A scene cannot do what was asked: it is closed, read-only, or its budget is too small."""


class SceneFileError(SceneError):
    """A scene file is missing, damaged, foreign, newer or locked, or cannot be written."""


class SourceError(TreeletError):
    """A source file cannot be read, or holds something ambiguous."""
