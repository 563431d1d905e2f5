"""Drawing a call of any public operator, and describing it."""

import numpy as np

from tests.ops.records import pick
from tests.support.checks import ALL_RECORDS

_WEIGHTED = [record for record in ALL_RECORDS.values() for _ in range(record.share)]


def any_record(rng):
    return pick(rng, _WEIGHTED)


def brief(value):
    if isinstance(value, np.ndarray):
        held = f" {value.tolist()}" * (0 < value.size <= 8)
        return f"<{value.dtype} {value.shape}{held}>"
    if isinstance(value, dict):
        return ", ".join(f"{key}={brief(each)}" for key, each in value.items())
    return f"[{', '.join(map(brief, value))}]" if isinstance(value, list) else repr(value)[:80]
