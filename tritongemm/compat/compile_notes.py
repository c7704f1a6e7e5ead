"""Notes that a compiler pass leaves, and that come back when its graph is found in the cache.

The pass does not run then. But Inductor stores what a compile has added to its counters, and adds
that again on a hit. So each note is the name of a counter.
"""

import json
import sys

_PREFIX = "tritongemm: "


def add(*fields: str) -> None:
    sys.modules["torch._dynamo.utils"].counters["inductor"][_PREFIX + json.dumps(fields)] += 1


def read() -> list[list[str]]:
    utils = sys.modules.get("torch._dynamo.utils")  # Without it, nothing has been compiled.
    names = list(utils.counters["inductor"]) if utils else []
    return [json.loads(x.removeprefix(_PREFIX)) for x in names if x.startswith(_PREFIX)]
