"""What lies on the user's disk: handlers, and the bundles, locks and pages that are made from them."""

from .handlers import PACKAGED_COMMON, Handler, all_handlers, find_handler, find_root, select_handlers

__all__ = ["PACKAGED_COMMON", "Handler", "all_handlers", "find_handler", "find_root", "select_handlers"]
