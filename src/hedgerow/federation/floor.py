"""The minimum cell size of one run, as all its parties agree on it in the handshake."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

USUAL_FLOOR = 20


class Floor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Small cells are always merged until they have `rows` rows.

    The floor `binds` where a site has a policy or a study. Only then is a job refused for its size.
    """

    rows: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)] = USUAL_FLOOR
    binds: bool = False

    @classmethod
    def strictest(cls, floors: Iterable["Floor"]) -> "Floor":
        """The highest of those that bind, if any does."""
        return max(floors, key=lambda floor: (floor.binds, floor.rows))
