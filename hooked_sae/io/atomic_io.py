"""Overwrite protection, and atomic replacement of a set of files."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_READ_ATTEMPTS = 100


def check_overwrite(
    paths: Iterable[Path],
    description: str,
    *,
    ours: Callable[[], bool],
    same: Callable[[], bool] = lambda: True,
    remedy: str = "Choose another path.",
) -> None:
    """Raise unless all of `paths` may be written. This modifies nothing, so call it early.

    If any path exists, both predicates must hold. One that fails to read a file counts as false.

    Args:
        paths: The files to be written.
        description: Their content, for error messages, such as "an SAE".
        ours: Whether hooked_sae wrote the existing files.
        same: Whether they have the same content, or the user asked to replace them.
        remedy: The end of the error message if `same` is false.
    """
    paths = list(paths)
    if existing := [path for path in paths if os.path.lexists(path)]:
        if not _evaluate_predicate(ours):
            raise FileExistsError(
                f"{existing[0]} exists, and is not known to be part of {description} that "
                "hooked_sae wrote, so it is never replaced. Move it, or choose another path."
            )
        if not _evaluate_predicate(same):
            raise FileExistsError(
                f"{existing[0].parent} already contains {description} that differs. {remedy}"
            )
    for path in paths:
        check_writable(path)


def check_writable(path: Path) -> None:
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not directory.is_dir():
        raise NotADirectoryError(f"{directory} is not a directory, so {path} cannot be written.")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise PermissionError(f"{directory} is read-only. Choose another path.")


def _evaluate_predicate(predicate: Callable[[], bool]) -> bool:
    try:
        return bool(predicate())
    except (FileNotFoundError, IsADirectoryError, ValueError, LookupError, TypeError):
        return False


@contextmanager
def replace_files(manifest: Path) -> Iterator[Path]:
    """Yield an empty staging directory, whose files then atomically move beside `manifest`.

    `manifest` is the file that identifies the set to readers, such as sae.json. One rename commits
    the set: `read_consistently` sees it from then on, and if the process is killed the next write
    finishes the move. Writers hold a lock, so `check_overwrite` in the block is free of races.
    """
    check_writable(manifest)
    manifest.parent.mkdir(parents=True, exist_ok=True)
    lock, staging = _get_hidden_path(manifest, "lock"), _get_hidden_path(manifest, "partial")
    with FileLock(lock):
        try:
            _publish_committed(manifest)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            yield staging
            for file in staging.iterdir():
                # safetensors ignores the umask, which the new directory's mode reflects.
                file.chmod(staging.stat().st_mode & 0o666)
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            staging.rename(_get_hidden_path(manifest, "new"))
            _publish_committed(manifest)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):  # Windows cannot unlink an open file; filelock removes it.
                lock.unlink()


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a staging path, whose file then atomically replaces `path`."""
    with replace_files(path) as directory:
        yield directory / path.name


def _publish_committed(manifest: Path) -> None:
    if not (committed := _get_hidden_path(manifest, "new")).is_dir():
        return
    if data_files := [file for file in committed.iterdir() if file.name != manifest.name]:
        # Other libraries' readers must never find old settings beside new weights.
        manifest.unlink(missing_ok=True)
    for file in data_files:
        file.replace(manifest.with_name(file.name))
    if (committed / manifest.name).exists():
        (committed / manifest.name).replace(manifest)
    committed.rmdir()


def _get_hidden_path(manifest: Path, state: str) -> Path:
    return manifest.with_name(f".{manifest.name}.{state}")


def find_committed_file(manifest: Path, name: str | None = None) -> Path:
    """Locate `manifest`, or the file `name` of its set, even if the writer was killed."""
    committed = _get_hidden_path(manifest, "new") / (name or manifest.name)
    return committed if committed.is_file() else manifest.with_name(name or manifest.name)


def read_consistently[T](manifests: Iterable[Path], read: Callable[[], T]) -> T:
    """Call `read`, which uses `find_committed_file`, retrying if a writer moved the files."""
    watched = [
        path for manifest in manifests for path in (_get_hidden_path(manifest, "new"), manifest)
    ]
    for _ in range(_READ_ATTEMPTS):
        snapshot = _snapshot_paths(watched)
        try:
            result = read()
        except (OSError, ValueError, RuntimeError):
            if _snapshot_paths(watched) == snapshot:
                raise
        else:
            if _snapshot_paths(watched) == snapshot:
                return result
    raise TimeoutError(f"{watched[0].parent} is being rewritten too often to read. Try later.")


def _snapshot_paths(paths: Iterable[Path]) -> list[object]:
    state: list[object] = []
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            stat = path.stat()
            state += [path, stat.st_ino, stat.st_ctime_ns, path.is_dir() and os.listdir(path)]
    return state
