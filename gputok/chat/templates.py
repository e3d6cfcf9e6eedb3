"""Chat templates, in Jinja's sandbox, with the names and filters that transformers gives them."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gputok.errors import InputError

# Written around a generation block. They are lone surrogates, which messages no longer hold.
OPEN, CLOSE = "\ud801", "\ud802"
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class _Generation(Extension):
    """`{% generation %}...{% endgeneration %}` marks what the assistant wrote."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body, lineno=line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return OPEN + caller() + CLOSE


class _Namespace(Namespace):
    """Takes no private names, since Python and Jinja call some of those behind the sandbox."""

    def __init__(self, /, *args: Any, **names: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **names).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace cannot hold the private name {name!r}")
        super().__setitem__(name, value)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    """There is no loader, so a template can include or import no file."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse,
        namespace=_Namespace,
        strftime_now=lambda form: datetime.now().strftime(form),
    )
    try:
        return sandbox.from_string(source)
    except TemplateSyntaxError as error:
        raise InputError(
            f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
        ) from None
    except (RecursionError, SyntaxError) as error:
        raise InputError(f"The chat template cannot be compiled: {error}.") from None


def marks_generation(source: str) -> bool:
    return _GENERATION.search(source) is not None
