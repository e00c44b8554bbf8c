"""Prints the licence notices of all that the packages hold: notices.py TOOLCHAIN STANDARD_TEXTS PI_BUNDLE."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TARGETS = [
    f"{cpu}-{system}" for cpu in ("x86_64", "aarch64") for system in ("unknown-linux-gnu", "apple-darwin")
]
NOTICE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice|third.party", re.IGNORECASE)


class Component(NamedTuple):
    title: str
    licence: str
    authors: str
    # If there are none, the standard text of the licence is given.
    files: list[Path]


def cargo(*words: str) -> str:
    return subprocess.check_output(["cargo", *words, "--locked"], cwd=ROOT, text=True)


def notice_files(folder: Path) -> list[Path]:
    """Those in the folder, and those of the C code that a crate carries."""
    found = (path for path in folder.rglob("*") if NOTICE_FILE.match(path.name) and path.is_file())
    return sorted(path for path in found if path.suffix in ("", ".txt", ".md") or path.parent == folder)


def crates() -> Iterator[Component]:
    """The crates that are linked in. Build scripts and macros leave none of their own code."""
    targets = [f"--target={target}" for target in TARGETS]
    tree = cargo("tree", "--package=turnhost", "--edges=normal,no-proc-macro", "--prefix=none", *targets)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    for crate in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            authors = ", ".join(crate["authors"]) or f"the authors of {crate['repository']}"
            files = notice_files(Path(crate["manifest_path"]).parent)
            yield Component(f"{crate['name']} {crate['version']}", crate["license"], authors, files)


def npm_packages(bundle: Path) -> Iterator[Component]:
    """QuickJS's package, and those that esbuild names in the bundle's comments."""
    bundled = re.findall(r"^ *// (.*node_modules/(?:@[^/]+/)?[^/]+)/", bundle.read_text(), re.MULTILINE)
    if not bundled:
        sys.exit(f"{bundle} names no package; has esbuild dropped its comments?")
    for path in sorted({*bundled, "node_modules/quickjs-wasi"}):
        folder = ROOT / "worker/pi" / path
        package = json.loads((folder / "package.json").read_text())
        title = f"{package['name']} {package['version']}"
        yield Component(title, package["license"], package.get("author", ""), notice_files(folder))


def others(toolchain: Path) -> Iterator[Component]:
    """What the packages above hold without naming it."""
    authors = "Fabrice Bellard, Charlie Gordon, Ben Noordhuis and Saúl Ibarra Corretgé, and Unicode, Inc."
    yield Component("QuickJS-NG, in quickjs.wasm", "MIT AND Unicode-3.0", authors, [])
    authors = "the authors of wasi-libc, Rich Felker and the authors of musl, and Nuxi"
    yield Component("wasi-libc, in quickjs.wasm", "MIT AND BSD-2-Clause", authors, [])
    glibc = toolchain / "x86_64-conda-linux-gnu/sysroot/usr/share/licenses/glibc"
    title = (
        "The GNU C Library 2.28, linked statically into executor-x86_64 and executor-aarch64. It is that\n"
        "of conda-forge's sysroot packages, whose recipe names its source. sdk/package, in turnhost's\n"
        "source, can link the executors again with another copy of it"
    )
    files = [glibc / "COPYING.LIB", glibc / "LICENSES"]
    yield Component(title, "LGPL-2.1-or-later", "the Free Software Foundation, Inc.", files)


def main(toolchain: Path, standard: Path, bundle: Path) -> None:
    headings: dict[str, list[str]] = {}
    for title, licence, authors, files in [*crates(), *npm_packages(bundle), *others(toolchain)]:
        heading = f"{title} ({licence})" + ("" if files else f", copyright {authors}")
        named = (standard / f"{name}.txt" for name in re.split(r"[ /()]+", licence))
        files = files or [path for path in named if path.exists()]
        if not files:
            sys.exit(f"{title} has no licence file, and there is no standard text of {licence}")
        for file in files:
            headings.setdefault(file.read_text(errors="replace").strip(), []).append(heading)
    print(
        "The packages of turnhost hold the software below. RUST-NOTICES.html covers Rust's standard library."
    )
    print("They also hold SQLite, which is in the public domain.")
    for text, covered in headings.items():
        print("", "=" * 100, *dict.fromkeys(covered), "", text, sep="\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
