"""Renders a template, with its style and script inlined so that the output needs nothing else."""

from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

_TEMPLATES = Environment(
    loader=PackageLoader("mlckit.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@cache
def _asset(name: str) -> Markup:
    return Markup((files("mlckit.views") / "assets" / name).read_text(encoding="utf-8"))


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(asset=_asset, **values)
