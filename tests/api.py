"""The public interface, read from the code. `make api` records it and writes docs/api.md."""

import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import json
import pkgutil
import re
from pathlib import Path

import typer
from flax import linen

from roundel.cli import app

ROOT = Path(__file__).parent.parent
RECORD, REFERENCE = ROOT / "tests/released/interface.json", ROOT / "docs/api.md"
HAS_TORCH = importlib.util.find_spec("torch") is not None

# Not in `__all__`, since they need an extra.
LAZY = {"torch_bridge": ["export_pretrained", "quantize_pretrained", "read_quantized"]}
# Public functions return these. Users read them, but neither import nor build them.
RESULTS = (
    "roundel.rewrite.report:Report",
    "roundel.rewrite.report:Row",
    "roundel.rewrite.measuring:Statistics",
    "roundel.rewrite.statistics:StepStatistics",
    "roundel.rewrite.statistics:Figures",
    "roundel.rewrite.ranking:Ranking",
    "roundel.rewrite.ranking:Effect",
    "roundel.learned.fit:History",
    "roundel.learned.many_blocks:LearnedBlock",
    "torch_bridge.modules:JaxFunction",
)
# Released, and so recorded, but of no use outside roundel: the reference leaves them out.
PLUMBING = {"from_elements", "first_match", "resolve", "relaxed", "losses", "tunings"}
# The reference's sections, and how the names of the modules in each start.
SECTIONS = {
    "Formats": "roundel.formats",
    "Roundings": "roundel.rounding",
    "Quantizers and stored arrays": "roundel.arrays",
    "Rules": "roundel.rules",
    "Products and fixed-point arithmetic": "roundel.ops",
    "Optimizers": "roundel.optim",
    "Whole models": "roundel.rewrite",
    "Learned rounding": "roundel.learned",
    "Formats for a size": "roundel.budget",
    "The torch bridge": "torch_bridge",
}
INTRODUCTION = """# API reference

`make api` writes this page from the code. Each name links to its source, and `help(name)` gives its
whole docstring. Whatever is not listed here may change. Names in parentheses are results, which are
read but not imported. `roundel --help` lists the commands, and the
[glossary](glossary.md) has the terms."""


def public():
    """Every public function and class, by its dotted name."""
    found, modules = {}, ["roundel", "torch_bridge"][: 1 + HAS_TORCH]
    modules = [(name, importlib.import_module(name)) for name in modules]
    for prefix, module in modules:
        for name in [*module.__all__, *LAZY.get(prefix, ())]:
            value = getattr(module, name)
            if inspect.ismodule(value):
                modules.append((f"{prefix}.{name}", value))
            else:
                found[f"{prefix}.{name}"] = value
    for path in RESULTS:
        if HAS_TORCH or not needs_torch(path):
            found[f"{path.split('.')[0]}.({path.split(':')[1]})"] = pkgutil.resolve_name(path)
    return found


def needs_torch(name):
    return name.startswith("torch_bridge")


def own_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith(("roundel", "torch_"))]


def members(value):
    """The methods and properties that this project gives a class."""
    if not inspect.isclass(value) or issubclass(value, linen.Module):
        return {}
    kinds = (classmethod, staticmethod, property, functools.cached_property)
    return {
        name: getattr(value, name)
        for base in reversed(own_bases(value))
        for name, member in vars(base).items()
        if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, kinds))
    }


def fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def parameters(value):
    """A signature as a list, such as ["x", "*", "axis=-1"]. A property has None."""
    if not callable(value):
        return None
    listed = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    if inspect.isclass(value) and issubclass(value, linen.Module):
        own = {name for base in own_bases(value) for name in inspect.get_annotations(base)}
        own -= {"parent", "name"}
        return ["*args", *(spell(p.name, p.default) for p in listed if p.name in own), "**kwargs"]
    words = []
    for p in listed:
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        words.append(spell(stars + p.name, p.default))
    return words


def spell(name, default):
    if default is inspect.Parameter.empty:
        return name
    if isinstance(default, enum.Enum | Path):
        return f"{name}={default}"
    return f"{name}={getattr(default, '__name__', None) or repr(default)}"


def command_line(command):
    """A command's arguments and flags, in the form of `parameters`."""
    words = {"argument": [], "option": []}
    for p in command.params:
        default = inspect.Parameter.empty if p.required else p.default
        words[p.param_type_name] += [spell(name, default) for name in [*p.opts, *p.secondary_opts]]
    return [*words["argument"], "*", *words["option"]]


def interface():
    """What a user's program can rely on: the parameters of each name, member and command."""
    commands = typer.main.get_command(app).commands
    found = {f"roundel {name}": command_line(command) for name, command in commands.items()}
    for name, value in public().items():
        if name.endswith(")"):
            found |= {f"{name}.{field}": None for field in fields(value)}
        else:
            found[name] = parameters(value)
        found |= {f"{name}.{each}": parameters(member) for each, member in members(value).items()}
    return found


def keeps_working(old, new):
    """Whether every call that fits the `old` parameters means the same under the `new`."""
    if old is None or new is None:
        return old == new

    def read(words):
        defaults = dict(word.partition("=")[::2] for word in words)
        names = [*defaults, "*"]
        positional = names[: next(i for i, name in enumerate(names) if name.startswith("*"))]
        defaults.pop("*", None)
        return positional, defaults

    (old_order, old), (new_order, new) = read(old), read(new)
    return (
        new_order[: len(old_order)] == old_order
        and all(name in new and default in ("", new[name]) for name, default in old.items())
        and all(name in old or default or name[0] == "*" for name, default in new.items())
    )


def breaks(recorded, present):
    return [
        f"{name}: {old} -> {present.get(name, 'removed')}"
        for name, old in recorded.items()
        if (HAS_TORCH or not needs_torch(name))
        and (name not in present or not keeps_working(old, present[name]))
    ]


def summary(value):
    """The first paragraph of the value's own docstring. Generated ones repeat the signature."""
    text = inspect.cleandoc(value.__doc__ or "").split("\n\n")[0]
    return "" if re.match(r"\w+\(", text) else " ".join(text.split())


def section(value, titles):
    """The text under a heading of the value's docstring, such as "Args:", or "" for none."""
    text = inspect.cleandoc(value.__doc__ or "")
    found = re.search(rf"^(?:{titles}):\n((?:  .*\n?)+)", text, re.MULTILINE)
    return found[1] if found else ""


def descriptions(value):
    """Each line of "Args:" or "Attributes:", as the names that it is about and what it says."""
    lines = re.split(r"^  (?=\S)", section(value, "Args|Attributes"), flags=re.MULTILINE)[1:]
    pairs = [" ".join(line.split()).partition(":")[::2] for line in lines]
    return [(names.split(", "), text.strip()) for names, text in pairs]


def misdescribed(value):
    """The arguments that have no description, and the described names that are no argument."""
    arguments = {word.partition("=")[0] for word in parameters(value)}
    described = {name for names, text in descriptions(value) if text for name in names}
    return sorted((arguments ^ described) - {"*", "*args", "**kwargs"})


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def table(value, heading):
    rows = [
        "| {} | {} |".format(quoted(names), text.replace("|", r"\|"))
        for names, text in descriptions(value)
    ]
    return "\n".join([f"| {heading} | description |", "|---|---|", *rows]) if rows else ""


def returns(value):
    text = " ".join(section(value, "Returns").split())
    return text and f"**Returns:** {text}"


def call(name, value):
    words = parameters(value)
    return f"`{name}`" if words is None else f"`{name}({', '.join(words)})`"


def method(name, member):
    """A list item, with one beneath it for each line of "Args:"."""
    items = [f"  - {quoted(names)}: {text}" for names, text in descriptions(member)]
    return "\n".join([f"- {call(f'.{name}', member)}: {summary(member)}", *items])


def entry(name, value):
    source = Path(inspect.getsourcefile(inspect.unwrap(value))).relative_to(ROOT).as_posix()
    short = name.rpartition(".")[2]
    is_result = name.endswith(")")
    own = {each: member for each, member in members(value).items() if each not in PLUMBING}
    described = {name for names, _ in descriptions(value) for name in names}
    listed = [method(each, member) for each, member in own.items() if summary(member)]
    others = [f"`.{field}`" for field in fields(value) if is_result and field not in described]
    others += [call(f".{each}", member) for each, member in own.items() if not summary(member)]
    parts = [
        f"### [{short if is_result else name}](../{source})",
        "" if is_result else call(short, value),
        summary(value),
        table(value, "field" if is_result else "argument"),
        returns(value),
        "\n".join([*listed, f"- {', '.join(others)}"] if others else listed),
    ]
    return "\n\n".join(filter(None, parts))


def reference():
    sections = {title: [] for title in SECTIONS}
    for name, value in sorted(public().items(), key=lambda item: item[1].__module__):
        (title,) = [t for t, start in SECTIONS.items() if value.__module__.startswith(start)]
        sections[title].append(entry(name, value))
    parts = ["\n\n".join([f"## {title}", *entries]) for title, entries in sections.items()]
    return "\n\n".join([INTRODUCTION, *parts]) + "\n"


def record():
    present = interface()
    if broken := breaks(json.loads(RECORD.read_text()), present):
        raise SystemExit("\n".join(["Users' programs would break:", *broken]))
    lines = [f"{json.dumps(name)}: {json.dumps(words)}" for name, words in sorted(present.items())]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if not HAS_TORCH:
        raise SystemExit("The bridge is part of the interface, so this needs torch.")
    record()
    REFERENCE.write_text(reference(), encoding="utf-8")
