"""How a gated matrix stays one when it is flattened, as by `jit`."""

import dataclasses
from typing import Any

from jsparse._formats.pattern import StaticPattern


@dataclasses.dataclass(frozen=True, eq=False)
class GatedMark:
    """Stands for a matrix's static pattern, or for None, in the structure of its pytree.

    It equals what it stands for, so that a gated matrix can take an ungated one's place beside an
    optimizer's state, in a loop's carry and in `cond`. It asks products to skip blocks of zeros,
    which is right whatever has become of the values.
    """

    pattern: StaticPattern | None

    def __eq__(self, other: object) -> bool:
        return self.pattern == unmarked(other)

    def __hash__(self) -> int:
        return hash(self.pattern)


def unmarked(static: Any) -> Any:
    return static.pattern if isinstance(static, GatedMark) else static
