"""The released path of `workspace.protected`."""

from ..workspace.protected import ADAPTER as ADAPTER
from ..workspace.protected import CARD as CARD
from ..workspace.protected import HIDDEN as HIDDEN
from ..workspace.protected import MODEL_CODE as MODEL_CODE
from ..workspace.protected import MODEL_FOLDERS as MODEL_FOLDERS
from ..workspace.protected import PROTECTED as PROTECTED
from ..workspace.protected import WEIGHTS as WEIGHTS
from ..workspace.protected import fold as fold
from ..workspace.protected import is_plain_path as is_plain_path
from ..workspace.protected import protection as protection
