from treeletcl.builder.pipeline import BuildReport as BuildReport
from treeletcl.builder.pipeline import build as build
from treeletcl.device import DeviceInfo as DeviceInfo
from treeletcl.device import list_devices as list_devices
from treeletcl.errors import DeviceError as DeviceError
from treeletcl.errors import PoolError as PoolError
from treeletcl.errors import SceneError as SceneError
from treeletcl.errors import SceneFileError as SceneFileError
from treeletcl.errors import SourceError as SourceError
from treeletcl.errors import TreeletError as TreeletError
from treeletcl.pool import UPLOAD_STRATEGIES as UPLOAD_STRATEGIES
from treeletcl.pool import FlushReport as FlushReport
from treeletcl.pool import SlotPool as SlotPool
from treeletcl.pool import aligned_zeros as aligned_zeros
from treeletcl.sources import Mesh as Mesh
from treeletcl.sources import Points as Points
from treeletcl.sources import Voxels as Voxels

__version__: str
from treeletcl.shapes import Box as Box
from treeletcl.shapes import Sphere as Sphere
