"""Act on a module once the program has imported it."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType

Actions = Mapping[str, Callable[[], None]]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, actions: Actions) -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    self._act_after(spec.loader, name)
                return spec
        return None

    def _act_after(self, loader: importlib.abc.Loader, name: str) -> None:
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                self._actions[name]()

        vars(loader)["exec_module"] = execute_and_act


@contextlib.contextmanager
def after_imports(actions: Actions) -> Iterator[None]:
    """Run each module's action right after its import, or now if that has happened."""
    for name, action in actions.items():
        if name in sys.modules:
            action()
    finder = _Finder(actions)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
