"""What computes on each device. Backends trust their arguments, which `bnb_core.ops` has checked."""

from .backend import Backend as Backend
from .backend import Route as Route
from .selection import backend_for as backend_for
from .selection import backend_on as backend_on
from .selection import open_backend as open_backend
from .selection import using as using
