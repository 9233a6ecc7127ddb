"""A `pickle_module` for torch.load that takes more plain data than `weights_only` does, and runs no code either.

Only tensors and the built-in containers are really built. The other plain types become inert records.
"""

import collections
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

PLAIN = re.compile(
    r"datetime\.(date|time|datetime|timedelta|timezone)|argparse\.Namespace|types\.SimpleNamespace|decimal\.Decimal"
    r"|pathlib(\._local)?\.\w*Path|collections\.(deque|Counter)|torch\.(Size|device|Tensor)"
    r"|(builtins|__builtin__)\.(list|dict|set|frozenset|tuple|int|long|float|complex|bool|str|range|slice|byte\w+)"
    r"|numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
)
MAKERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *factory: {},
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "torch._utils._rebuild_tensor_v2": lambda *parts: torch._utils._rebuild_tensor_v2(*parts),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
}


class Record:
    """What would have been built, and from what."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None: ...

    def strings(self) -> list[str]:
        """The items, if this was a NumPy array of text."""
        match self.state or self.arguments:  # pickle's protocol 5 passes the data as an argument
            case (_, _, _, _, list() as items):
                return items
            case (_, _, Record() as dtype, _, data) | (data, Record() as dtype, _, _):
                if re.fullmatch(r"U\d+", code := dtype.arguments[0]):
                    return np.frombuffer(data, code).tolist()
        return []


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a new object, since a pickle can set attributes on whatever it is given.
        if make := MAKERS.get(path := f"{module}.{name}"):
            return lambda *arguments: make(*arguments)
        if PLAIN.fullmatch(path) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return type("Record", (Record,), {})
        raise pickle.UnpicklingError(f"GLOBAL {path}")
