"""Config files: flags as one flat JSON object or TOML table."""

import json
import tomllib
from collections.abc import Mapping
from typing import Any

from cm import storage
from cm.errors import UserError, check_version
from cm.flags import Size, spell

FORMAT_VERSION = 2  # the newest; each file has the oldest that has all of its flags


def read(path: str) -> dict[str, Any]:
    """The flags in a file."""
    if storage.isdir(path) or not storage.exists(path):
        raise UserError(f"--config {path} is not a file. Check the path.")
    data = storage.read(path)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{path} sets {twice[0]} twice. Remove one.")
        return dict(pairs)

    toml = path.lower().endswith(".toml")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        values = tomllib.loads(text) if toml else json.loads(text, object_pairs_hook=unique)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        example = "lr = 0.001" if toml else '{"lr": 0.001}'
        kind = "TOML" if toml else "JSON"
        raise UserError(f"{path} is not valid {kind}: {error}. Write it like {example}") from error
    if not isinstance(values, dict):
        raise UserError(f'{path} must hold one object of flags, like {{"lr": 0.001}}.')
    check_version(path, values.pop("format_version", 1), FORMAT_VERSION)
    values.pop("command", None)
    return values


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flags as JSON values."""
    return {n: spell(v) if isinstance(v, tuple | Size) else v for n, v in sorted(values.items())}


def write(path: str, values: Mapping[str, Any], command: str, version: int = 1) -> None:
    """`command` is the script that the flags belong to."""
    contents = {"format_version": version, "command": command, **plain(values)}
    storage.write(path, json.dumps(contents, indent=2).encode() + b"\n")
