"""Loading of user-defined classes, and digests of the source files that they depend on."""

import ast
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from seasonfl.utils import file_dependencies
from seasonfl.utils.errors import InputError, create_unknown_name_error
from seasonfl.utils.file_dependencies import is_user_path
from seasonfl.utils.files import compute_digest


def is_user_defined(name: str | type) -> bool:
    """Return True if `name` is a class or a "file.py:Class" reference."""
    return isinstance(name, type) or ".py" in name


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(("seasonfl.", "torchvision."))


def resolve_class(name: str | type, base: type) -> Any:
    """Return the subclass of `base` that `name` specifies: a class or "file.py:Class"."""
    file_dependencies.start_recording()
    cls = name if isinstance(name, type) else _load_class(name)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(f"{name} must be a subclass of {base.__name__}")
    return cls


def compute_class_digest(cls: type) -> str:
    """Digest the user code behind `cls`, so that an edit invalidates cached runs."""
    if is_built_in(cls):
        return ""
    if "_source_digest" in vars(cls):
        return str(vars(cls)["_source_digest"])
    module = sys.modules.get(cls.__module__)
    if module and "site-packages" not in getattr(module, "__file__", ""):
        cloudpickle.register_pickle_by_value(module)
    # Objects from other modules are pickled by reference, so their files are hashed too.
    return compute_digest(
        cloudpickle.dumps(cls), _hash_files(_find_user_files(list(sys.modules.values())))
    )


def _load_class(reference: str) -> Any:
    file, _, class_name = reference.rpartition(":")
    path = Path(file).absolute()
    if not file.endswith(".py"):
        raise InputError(f"{reference}: the class name is missing; use the form my_file.py:MyClass")
    from seasonfl.utils.randomness import fork_global_generators  # a report needs no torch

    if not path.is_file():
        raise InputError(f"{path}: no such file")
    module = types.ModuleType(f"own_{path.stem}")
    module.__file__ = str(path)
    file_dependencies.recorded.source_paths[path.name] = str(path)
    # A sibling module that is already imported may be stale, so it is imported again.
    hidden_modules = {
        key: sys.modules.pop(key)
        for key in list(sys.modules)
        if _is_imported_from(key, path.parent)
    }
    previous_names = set(sys.modules)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    previous_bytecode_flag = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        with fork_global_generators(0):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = previous_bytecode_flag
        sys.path.remove(str(path.parent))
        # Modules absent from sys.modules are pickled by value, and reloaded after an edit.
        new_modules = {key: sys.modules[key] for key in set(sys.modules) - previous_names}
        sibling_names = {key for key in new_modules if _is_imported_from(key, path.parent)}
        for key in sibling_names | (new_modules.keys() & {module.__name__}):
            del sys.modules[key]
        sys.modules.update(hidden_modules)
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if class_name not in classes:
        raise create_unknown_name_error(f"class in {path.name}:", class_name, classes)
    if not is_built_in(classes[class_name]):
        files = _add_imported_files(
            _find_user_files(list(new_modules.values())), [path.parent, *map(Path, sys.path)]
        )
        for source in files:
            constants = (
                node.value for node in _parse_nodes(source) if isinstance(node, ast.Constant)
            )
            file_dependencies.record_named_files(constants, [source.parent])
        source_digest = compute_digest(class_name, _hash_files(files))
        setattr(classes[class_name], "_source_digest", source_digest)  # noqa: B010
    return classes[class_name]


def _is_imported_from(module_name: str, directory: Path) -> bool:
    """Return True if the module `module_name` was imported from `directory`."""
    package_name = module_name.partition(".")[0]
    attributes = getattr(sys.modules[module_name], "__dict__", {})
    if package_name in ("seasonfl", "__main__") or not is_user_path(str(directory)):
        return False
    stem = directory / package_name
    if file := attributes.get("__file__"):
        return str(file) == f"{stem}.py" or str(file).startswith(f"{stem}{os.sep}")
    return str(stem) in str(attributes.get("__path__"))  # a namespace package


def _find_user_files(modules: list[types.ModuleType]) -> set[Path]:
    names = (str(getattr(module, "__dict__", {}).get("__file__")) for module in modules)
    return {
        Path(name)
        for name in names
        if name.endswith(".py") and is_user_path(name) and Path(name).is_file()
    }


def _add_imported_files(files: set[Path], roots: list[Path]) -> set[Path]:
    """Return `files` and all user files under `roots` that they import, transitively."""
    roots = [root.absolute() for root in roots if is_user_path(str(root.absolute()))]
    all_files = set(files)
    pending_files = list(files)
    while pending_files:
        for stem in _iterate_import_paths(pending_files.pop(), roots):
            for file in (Path(f"{stem}.py"), stem / "__init__.py"):
                if file not in all_files and is_user_path(str(file)) and file.is_file():
                    all_files.add(file)
                    pending_files.append(file)
    return all_files


def _iterate_import_paths(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the candidate paths, without suffix, of each module that `file` imports."""
    for node in _parse_nodes(file):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            level = getattr(node, "level", 0)
            for alias in node.names:
                parts = f"{package}.{alias.name}".strip(".").split(".")
                for root in file.parents[level - 1 : level] if level else roots:
                    yield from (
                        root.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)
                    )


def _parse_nodes(file: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:  # reported when the file is imported
        return []


def _hash_files(files: set[Path]) -> list[str]:
    """Digest the name and content of each of `files`, independently of its directory."""
    return sorted(compute_digest(file.name, file.read_bytes()) for file in files)
