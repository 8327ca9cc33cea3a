"""The limits on values, which every client and worker of one database shares."""

from typing import NamedTuple


class PayloadLimits(NamedTuple):
    """Those columns of `pgflowq.settings` that are checked before a value is sent."""

    max_payload_bytes: int
    max_nesting: int
    max_map_width: int
    max_error_length: int
