"""Replaces the CDN references of ASV's site with local copies of the libraries."""

import contextlib
import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Generator
from pathlib import Path

from tvmbench.model.errors import ProgressLogger, SetupError
from tvmbench.storage.cache import FINISHED, UnwritableCache, get_cache_directory, lock_entry

# For each npm package: the file names that ASV's page loads, mapped to paths in the package.
_LIBRARIES = {
    "jquery@3.3.1": {"jquery-3.3.1.min.js": "dist/jquery.min.js"},
    "flot@0.8.3": {
        f"jquery.flot{part}.min.js": f"jquery.flot{part}.js"
        for part in ("", ".time", ".selection", ".categories")
    },
    "flot-orderbars@1.0.0": {"jquery.flot.orderBars.js": "js/jquery.flot.orderBars.js"},
    "stupid-table-plugin@1.1.3": {"stupidtable.min.js": "stupidtable.js"},
    "blueimp-md5@2.19.0": {"md5.min.js": "js/md5.js"},
    "bootstrap@3.1.1": {
        "bootstrap.min.js": "dist/js/bootstrap.min.js",
        "bootstrap.min.css": "dist/css/bootstrap.min.css",
        "glyphs": "dist/fonts/glyphicons-halflings-regular.woff",
    },
}
_REMOTE_REFERENCE = re.compile(
    r'(src|href)="https://[^"]*/([^"/]+)" integrity="[^"]*" crossorigin="\w*"'
)


def install_site_libraries(site: Path, report_progress: ProgressLogger) -> None:
    local_paths = {}
    with _open_packages(report_progress) as packages:
        for package, files in _LIBRARIES.items():
            for name, path in files.items():
                local_paths[name] = f"vendor/{package.partition('@')[0]}/{path}"
                (site / local_paths[name]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(packages / package / "package" / path, site / local_paths[name])
    page = site / "index.html"
    text = _REMOTE_REFERENCE.sub(
        lambda tag: f'{tag[1]}="{local_paths[tag[2]]}"', page.read_text("utf-8")
    )
    page.write_text(text, "utf-8")


@contextlib.contextmanager
def _open_packages(report_progress: ProgressLogger) -> Generator[Path]:
    """Yield the directory of the unpacked packages: a temporary one if the cache is unwritable."""
    name = hashlib.sha256(" ".join(_LIBRARIES).encode()).hexdigest()[:12]
    directory = get_cache_directory() / f"asv-libraries-{name}"
    with contextlib.ExitStack() as stack:
        if not (directory / FINISHED).exists():
            try:
                stack.enter_context(lock_entry(directory))
            except UnwritableCache:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if not (directory / FINISHED).exists():
                _download_packages(directory, report_progress)
        yield directory


def _download_packages(directory: Path, report_progress: ProgressLogger) -> None:
    """Fetch and unpack the npm packages without running their scripts."""
    if not (npm := shutil.which("npm")):
        raise SetupError("npm is required to download the JavaScript libraries of ASV's site")
    report_progress(f"fetching the libraries of ASV's site into {directory}")
    directory.mkdir(exist_ok=True)
    command = [npm, "pack", "--ignore-scripts", "--loglevel=error", *_LIBRARIES]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise SetupError(f"can't fetch the libraries of ASV's site:\n{process.stderr.strip()}")
    for package in _LIBRARIES:
        archive = directory / f"{package.replace('@', '-')}.tgz"
        shutil.unpack_archive(archive, directory / package, filter="data")
    (directory / FINISHED).touch()
