"""The settings of `mmfruit count`, and the TOML file that holds them."""

import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from mmfruit.counting.defaults import DEFECT_FRAMES, RECONNECT_TIMEOUT
from mmfruit.counting.line import Line
from mmfruit.counting.measurement import Calibration
from mmfruit.counting.publishing.endpoint import parse_endpoints
from mmfruit.errors import InputError
from mmfruit.utils.atomic_write import write_text

# Control characters, and surrogates, which UTF-8 cannot encode.
_INVALID_NAME_PATTERN = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")

type _Direction = Literal["left", "right", "up", "down"]
type _Rule = Literal["vote", "defect"]
type _PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class CountingConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a count. Each has the meaning of the flag of its name.

    Args:
        lines: Each line's x0, y0, x1, y1 in pixels, by name.
        direction: Count only crossings in this direction.
        rule: How frames give a grade. By default "defect", if a class is one.
        defects: The classes that overrule the vote. By default they are inferred from the class names.
        defect_frames: The number of frames in which a defect must be detected.
        pixels_per_mm: The image's scale at the line.
        size_bands: The ascending diameters in mm at which each next size band starts.
        ejector_distance_mm: The distance from the line to the ejector.
        score: The score threshold, which the caller passes to `mmfruit.load`.
        wait: Seconds for which to retry a live source that is down.
        publish: The URLs of the events' receivers. They may hold passwords, so they are never displayed.
    """

    lines: dict[str, list[float]] = msgspec.field(default_factory=dict)
    direction: _Direction | None = None
    rule: _Rule | None = None
    defects: list[str] | None = None
    defect_frames: Annotated[int, msgspec.Meta(ge=1)] = DEFECT_FRAMES
    pixels_per_mm: _PositiveFloat | None = None
    size_bands: tuple[float, ...] = ()
    ejector_distance_mm: _PositiveFloat | None = None
    score: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    wait: _PositiveFloat = RECONNECT_TIMEOUT
    publish: tuple[str, ...] = ()


SETTING_NAMES = CountingConfig.__struct_fields__


def read_config(path: Path) -> CountingConfig:
    """Read and validate a config file.

    Args:
        path: A TOML file in UTF-8. It need not have lines.

    Returns:
        Its settings, with defaults for the others.

    Raises:
        InputError: If the file cannot be read, or a setting is invalid.
    """
    return _parse_config(_read_text(path), path)


def apply_overrides(config: CountingConfig, **overrides: Any) -> CountingConfig:
    """Return `config` with each of `overrides` that is not None, as flags override the file."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    # The rule and the defects are one decision, so a flag for one overrules the file's opposite choice.
    if overrides.get("rule") == "vote":
        overrides.setdefault("defects", None)
    elif "defects" in overrides:
        overrides.setdefault("rule", None)
    return msgspec.structs.replace(config, **overrides)


def validate_lines(lines: object) -> None:
    """Raise `InputError` unless `lines`, which may be untrusted data, maps usable names to x0, y0, x1, y1."""
    if not isinstance(lines, Mapping):
        raise InputError("lines", "expected a table of NAME = [X0, Y0, X1, Y1]")
    for name, endpoints in lines.items():
        source = f"line {name!r}"
        if name in SETTING_NAMES:
            raise InputError(source, "has a setting's name; move the setting above [lines], or rename the line")
        if not name.strip() or _INVALID_NAME_PATTERN.search(name):
            raise InputError(source, "expected a name of printable characters")
        try:
            Line(msgspec.convert(endpoints, tuple[float, float, float, float]), name)
        except msgspec.ValidationError:
            raise InputError(source, "expected four numbers, X0, Y0, X1, Y1") from None


def format_config(lines: Mapping[str, Sequence[float]], path: Path | None = None) -> str:
    """Return the text of a config file.

    Args:
        lines: Each line's x0, y0, x1, y1 in pixels, by name. They replace all lines of the file.
        path: The file whose other settings and comments are kept, if it exists. They may hold passwords.

    Returns:
        TOML text.

    Raises:
        InputError: If a line is invalid, or `path` is not a valid config file.
    """
    import tomlkit

    validate_lines(lines)
    text = ""
    if path and path.exists():
        text = _read_text(path)
        _parse_config(text, path)
    document = tomlkit.parse(text)
    # The order matters: the lanes lie along the first line.
    if list(document.get("lines", {})) != list(lines):
        document.pop("lines", None)
        # Unlike a [lines] header, an inline table does not capture a setting that a user appends to the file.
        document["lines"] = tomlkit.inline_table()
    for name, endpoints in lines.items():
        document["lines"][name] = [int(value) if float(value).is_integer() else value for value in endpoints]
    return tomlkit.dumps(document)


def save_lines(path: Path, lines: Mapping[str, Sequence[float]]) -> None:
    """Replace the lines in the config file at `path` atomically, or create it. See `format_config`."""
    write_text(path, format_config(lines, path))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(path, "expected TOML text in UTF-8; save it as UTF-8") from None
    except OSError as error:
        raise InputError(path, str(error.strerror)) from None


def _parse_config(text: str, path: Path) -> CountingConfig:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(path, f"is not valid TOML: {error}") from None
    if unknown_names := table.keys() - SETTING_NAMES:
        raise InputError(path, f"has an unknown key {min(unknown_names)!r}; expected {', '.join(SETTING_NAMES)}")
    # msgspec's message would not list the choices.
    for name, choices in {"direction": get_args(_Direction.__value__), "rule": get_args(_Rule.__value__)}.items():
        if name in table and table[name] not in choices:
            raise InputError(path, f"expected one of {', '.join(choices)} for `{name}`, got {table[name]!r}")
    try:
        validate_lines(table.get("lines", {}))
        config = msgspec.convert(table, CountingConfig)
        # A flag may give the scale.
        Calibration(config.pixels_per_mm or 1, config.size_bands)
        parse_endpoints(config.publish)
    except (InputError, msgspec.ValidationError) as error:
        raise InputError(path, str(error).replace("`$.", "`").replace(" | null", "")) from None
    if config.rule == "vote" and config.defects:
        raise InputError(path, 'has `defects`, which rule = "vote" does not take')
    return config
