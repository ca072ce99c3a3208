"""Extensions of griffe that shape the manual's generated reference. zensical.toml names them."""

import re
from typing import Any

import griffe

from projects import find_projects

# As in doctest, an example runs from its prompt to the next blank line.
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    """Puts each `>>>` example in a block of code, since Markdown would take it for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


class HideConstructors(griffe.Extension):
    """Leaves out the constructor of a class that users are only handed, since it is no promise."""

    def __init__(self) -> None:
        self.returned = set()
        for project in find_projects().values():
            for name in project.settings.get("returned", []):
                self.returned.add((project.module, name))

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        package = ".".join(cls.path.split(".")[:2])
        if (package, cls.name) in self.returned:
            cls.members.pop("__init__", None)
