"""From presets, YAML files and KEY=VALUE words to a checked `Config`."""

import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import yaml

from attn_jax.config.schema import RULES, SECTIONS, SENTENCE_RULES, UNSECTIONED, Config, CorpusConfig, DecodeConfig
from attn_jax.errors import UserError

# A wheel holds the presets beside this file; a checkout has them at its top.
_PACKAGED = Path(__file__).parent / "presets"
PRESETS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "configs"

_REQUIRED = "???"
CORPUS_KEYS = ("data.train", "data.valid", "data.test")
_TEMPLATE_KEYS = ("data.prompt", "data.answer")
_CORPUS_FORMS = "a prefix such as data/train, a file, {source: FILE, target: FILE}, {tfds: NAME, split: S} or a list"
_FORMS = {
    **dict.fromkeys(CORPUS_KEYS, _CORPUS_FORMS),
    **dict.fromkeys(("data.source_lang", "data.target_lang"), "a language code, such as de or pt-BR"),
    **dict.fromkeys(_TEMPLATE_KEYS, 'a template in quotes, such as "Summarise: {text}"'),
    "decode.early_stopping": "true, false, count or estimate",
    "train.profile": "a first and a last step, as in [10,12]",
    "cluster.coordinator": "slurm, mpi, tpu, alone or HOST:PORT",
}


class _Setting(NamedTuple):
    value: Any
    origin: str  # the start of an error message: "file.yaml: ", or nothing for the command line
    preset: str = ""  # that it stands in, unless the user gave it


class Sources(NamedTuple):
    """Where the values of a `Config` came from."""

    given: tuple[str, ...]  # the keys that the user chose, sorted
    presets: tuple[str, ...]  # those that the rest came from, over the defaults


def load_config(name: str | os.PathLike[str], *overrides: str) -> Config:
    """Loads the preset or YAML file `name`, with whatever it `extends`, and applies the KEY=VALUE `overrides`.

    attn_jax.load_config("multi30k", "model.dropout=0.2")
    """
    presets: list[str] = []
    settings = _read_file(_find(os.fspath(name), Path()), (), presets) | _read_overrides(overrides)
    given = [key for key, setting in settings.items() if not setting.preset]
    return _with_sources(_checked(settings), given, presets)


def sources_of(config: Config) -> Sources:
    """A key is the user's choice if it was typed, or if its value is no longer the one that a preset suggested."""
    suggested = as_flat_dict(Config()) if config.suggested is None else config.suggested
    given = [key for key, value in as_flat_dict(config).items() if key not in suggested or value != suggested[key]]
    return Sources(tuple(sorted(given)), config.presets)


def override(config: Config, overrides: Sequence[str], *, allowed: tuple[str, ...]) -> Config:
    """Applies KEY=VALUE words to a finished model's settings. Keys must start with one of `allowed`."""
    changes = _read_overrides(overrides)
    for key in changes:
        if key in RULES and not key.startswith(allowed):
            choices = ", ".join(prefix + "*" if prefix.endswith(".") else prefix for prefix in allowed)
            raise UserError(f"{key} cannot be set for this command, which takes {choices}.")
    changed = with_values(config, {key: setting.value for key, setting in changes.items()})
    check_rules_can_apply(changed.decode, changes)
    return _with_sources(changed, {*sources_of(config).given, *changes}, config.presets)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Returns a checked copy with these dotted keys changed. That does not make them the user's choice."""
    settings = {key: _Setting(value, "") for key, value in (as_flat_dict(config) | dict(values)).items()}
    return _with_sources(_checked(settings), *sources_of(config))


def switch_off(config: Config, key: str, off: Any, obstacle: str) -> Config:
    """Switches off a setting that cannot apply, if a preset chose it, and refuses it if the user did."""
    if as_flat_dict(config)[key] == off:
        return config
    if key in sources_of(config).given:
        raise UserError(f"{key} {obstacle}, or set {key}={as_typed(off)}.")
    return with_values(config, {key: off})


def with_decoding(config: Config, settings: Mapping[str, Any]) -> Config:
    """Returns a copy with these `decode.*` keys changed, for one call."""
    if not settings:
        return config
    if "sample" in settings and not settings["sample"]:  # then what shapes sampling goes too
        settings = {"temperature": 1.0, "top_k": None, "top_p": None, **settings}
    changes = {f"decode.{name}": value for name, value in settings.items()}
    changed = with_values(config, changes)
    check_rules_can_apply(changed.decode, changes)
    return changed


def check_rules_can_apply(decode: DecodeConfig, given: Collection[str]) -> None:
    """Refuses a rule that the user asks for among the `given` keys, and that `decode.plain` would overrule."""
    for name in SENTENCE_RULES:
        if decode.plain and f"decode.{name}" in given and getattr(decode, name):
            raise UserError(f"decode.{name}=true has no effect under decode.plain=true. Add decode.plain=false.")


def _with_sources(config: Config, given: Collection[str], presets: Iterable[str]) -> Config:
    suggested = {key: value for key, value in as_flat_dict(config).items() if key not in given}
    return dataclasses.replace(config, presets=tuple(presets), suggested=suggested)


def from_flat_dict(values: Mapping[str, Any], path: object) -> Config:
    """Checks settings that were read from the file `path`."""
    return _checked({key: _Setting(value, f"{path}: ") for key, value in values.items()})


def as_flat_dict(config: Config) -> dict[str, Any]:
    """Returns every setting by its dotted key."""
    sections = {name: dataclasses.asdict(getattr(config, name)) for name in SECTIONS}
    return {key: getattr(config, name) for key, name in UNSECTIONED.items()} | dict(flatten(sections))


def as_dict(config: Config) -> dict[str, Any]:
    """Returns the settings by section, as they are stored."""
    tree: dict[str, Any] = {}
    for key, value in as_flat_dict(config).items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def flatten(tree: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields dotted keys, one level deep: a corpus given as a mapping is one value, and is replaced whole."""
    for name, value in tree.items():
        if name in SECTIONS and isinstance(value, dict | None):
            yield from ((f"{name}.{key}", inner) for key, inner in (value or {}).items())
        else:
            yield str(name), value


def as_typed(value: Any) -> str:
    """Returns a value as it is written after KEY=."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, since YAML reads the language `no` as false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, value) in enumerate(node.value):
            is_a_template = f"data.{key.value}" in _TEMPLATE_KEYS or key.value in _TEMPLATE_KEYS
            if is_a_template and isinstance(value, yaml.MappingNode) and [x.value for _, x in value.value] == [""]:
                # YAML takes {summary} for a key without a value.
                node.value[index] = key, yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, f"{{{value.value[0][0].value}}}")
            if key.value in names[:index]:  # YAML would keep the last in silence
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _find(name: str, beside: Path) -> Path:
    for path in (beside / Path(name).expanduser(), PRESETS / f"{name}.yaml"):
        if path.is_file():
            return path
    names = {path.stem for path in PRESETS.glob("*.yaml")}
    if not name.startswith("table3"):  # there are twenty of those
        names = {"table3_*" if preset.startswith("table3") else preset for preset in names}
    presets = ", ".join(sorted(names))
    raise UserError(f"{name} is neither a YAML file nor a preset. The presets are {presets}.")


def _read_file(path: Path, children: tuple[Path, ...], presets: list[str]) -> dict[str, _Setting]:
    """Reads a file and its parents. It adds to `presets` those that the user named, here or in `extends`."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Remove one of the `extends` lines, or rename the file.")
    try:
        tree = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Correct the YAML: indent it with spaces, and put a template in quotes"
        raise UserError(f"{path}{line}: {error.problem}. {remedy}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to hold settings. Give another file.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines, such as `extends: multi30k`.")
    parents = tree.pop("extends", None) or []
    preset = path.stem if path.resolve().parent == PRESETS.resolve() else ""
    if preset:
        presets.append(preset)
    inherited: dict[str, _Setting] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        inherited |= _read_file(_find(str(parent), path.parent), (*children, path.resolve()), [] if preset else presets)
    return inherited | {key: _Setting(value, f"{path}: ", preset) for key, value in flatten(tree)}


def _read_overrides(words: Sequence[str]) -> dict[str, _Setting]:
    tree = {}
    for word in words:
        if not isinstance(word, str):
            raise UserError(f"each setting is a KEY=VALUE string of its own, but got {word!r}. Unpack a list with *.")
        key, equals, text = word.partition("=")
        if not equals:
            raise UserError(f"expected KEY=VALUE, such as decode.beam_size=4, but got {word}.")
        try:  # anything else stays as typed, so that a path may hold `#` or `: `
            quoted = re.sub(r"(?<=[\[,])\s*(\*[\w/*.-]*)\s*(?=[,\]])", r'"\1"', text)  # a pattern, and no YAML alias
            is_yaml = text == "null" or (text.startswith(("[", "{")) and key not in _TEMPLATE_KEYS)
            tree[key] = yaml.load(quoted, _Loader) if is_yaml else text
        except (yaml.YAMLError, RecursionError):
            remedy = "Write lists as [a, b], mappings as {a: b}, and a template in quotes"
            raise UserError(f"{key}: cannot read {text}. {remedy}.") from None
    return {key: _Setting(value, "") for key, value in flatten(tree)}


@functools.cache
def _adapter() -> pydantic.TypeAdapter[Config]:
    return pydantic.TypeAdapter(Config)


def _checked(settings: Mapping[str, _Setting]) -> Config:
    tree: dict[str, Any] = {}
    for key, (value, origin, _) in settings.items():
        if key not in RULES:
            raise UserError(f"{origin}unknown key {key}. Did you mean {_nearest_key(key)}?")
        if value == _REQUIRED:
            raise UserError(f"{key} is not set, and these settings need it. Add {key}=... to the command.")
        section, _, name = UNSECTIONED.get(key, key).rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return _adapter().validate_python(tree)
    except pydantic.ValidationError as failure:
        error = failure.errors()[0]
        for cause in (inner.get("ctx", {}).get("error") for inner in failure.errors()):
            if isinstance(cause, UserError):
                raise cause from None
        place = error["loc"]
        key = next((key for key, name in UNSECTIONED.items() if name == place[0]), ".".join(map(str, place[:2])))
        value, origin, _ = settings[key]
        demand = f"should be {_FORMS[key]}" if key in _FORMS else _demand(error)
        for inner in failure.errors():  # each form of a corpus has its complaint; one about a key says the most
            *_, form, name = "", *map(str, inner["loc"])
            if CorpusConfig.__name__ in form and not name.isdigit():
                names = [field.name for field in dataclasses.fields(CorpusConfig)]
                if name not in names:
                    raise UserError(f"{origin}{key} has no key {name}. Its keys are {', '.join(names)}.") from None
                key, demand, value = f"{name} in {key}", _demand(inner), inner["input"]
                break
        raise UserError(f"{origin}{key} {demand}, but is {'null' if value is None else value or 'empty'}.") from None


def _demand(error: Any) -> str:
    return error["msg"].partition(" ")[2].split(", unable")[0]


def _nearest_key(key: str) -> str:
    def likeness(real: str) -> float:  # the last part counts apart, for a key that is in the wrong section or in none
        pairs = ((key, real), (key.rpartition(".")[2], real.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)

    return max(RULES, key=likeness)
