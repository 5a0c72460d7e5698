"""The checks. `uv run nox` runs lint, types and tests; `uv run nox -- NAME` only for one package.

Packages are found by their folders. Other arguments after `--` go to pytest or a benchmark.
"""

import os
import re
import shutil
import sys
import tempfile
import timeit
import tomllib
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nox
import tomlkit

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
# Without bytecode, importing torch takes twice as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

PYTHONS = ["3.11", "3.12", "3.13"]
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
WITHOUT_TORCH = {"shared", "bsa-audit", "poset-knorm", "prefmanip", "rm-contrast", "senspb"}
RESOLUTIONS = {"lowest": "lowest-direct", "newest": "highest"}


@dataclass(frozen=True)
class Package:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def distribution(self) -> str:
        return f"offprints-{self.name}"

    @property
    def module(self) -> str:
        return f"offprints.{self.name.replace('-', '_')}"

    @property
    def extras(self) -> list[str]:
        return list(self.metadata["project"].get("optional-dependencies", {}))

    @property
    def readme_extras(self) -> str:
        """The brackets of its README's install command, which must be enough for its demo."""
        readme = (self.folder / "README.md").read_text("utf-8")
        found = re.search(rf"pip install .*/{self.name}(\[.*?\])", readme)
        return found[1] if found else ""

    @property
    def public_names(self) -> list[str]:
        """Each with the private module that defines it."""
        stub = self.folder.joinpath("src", *self.module.split("."), "__init__.pyi")
        found = re.findall(r"from (\S+) import (\w+)", stub.read_text("utf-8"))
        return [f"{self.module}{module}.{name}" for module, name in found]

    @property
    def has_test_tools(self) -> bool:
        """Whether its tests run something that the package itself does not need."""
        return "test-tools" in self.metadata.get("dependency-groups", {})

    @property
    def metadata(self) -> dict:
        return tomllib.loads((self.folder / "pyproject.toml").read_text("utf-8"))

    def source(self, extras: list[str]) -> str:
        """What installs it from its folder."""
        return f"./{self.folder.as_posix()}" + (f"[{','.join(extras)}]" if extras else "")


WORKSPACE = Package(Path())
SHARED = Package(Path("shared"))
METHODS = [Package(path.parent) for path in sorted(Path("packages").glob("*/pyproject.toml"))]
PACKAGES = [SHARED, *METHODS]
PACKAGES_BY_NAME = {package.name: package for package in PACKAGES}


def parameters(packages: list[Package]) -> list[nox.param]:
    """Only the packages asked for, if any: skipped sessions would bury a benchmark's output."""
    asked = [package for package in packages if package.name in sys.argv]
    return [nox.param(package.name, id=package.name) for package in asked or packages]


def select(session: nox.Session, package: Package) -> list[str]:
    """Skip a package that the command line leaves out, and return the other arguments."""
    names = set(PACKAGES_BY_NAME)
    if (wanted := names & set(session.posargs)) and package.name not in wanted:
        session.skip("another package was asked for")
    rest = [argument for argument in session.posargs if argument not in names]
    if rest and not rest[0].startswith("-"):
        session.error(f"there is no package {rest[0]!r}, only {', '.join(sorted(names))}")
    return rest


def sync(session: nox.Session, *options: str) -> None:
    """Install at the pinned versions."""
    place = session.virtualenv.location
    session.run_install(
        *("uv", "sync", "--quiet", "--no-default-groups", f"--python={place}", *options),
        env={"UV_PROJECT_ENVIRONMENT": place},
    )


def install_pinned(session: nox.Session, package: Package, *options: str) -> None:
    """Install one package as built, with only what it declares. A cached wheel could be stale."""
    rebuild = [f"--reinstall-package={member.distribution}" for member in (package, SHARED)]
    sync(
        session,
        f"--package={package.distribution}",
        "--all-extras",
        "--no-editable",
        *rebuild,
        *options,
    )


def install_for_tests(session: nox.Session, package: Package) -> None:
    tools = ["--group=test-tools"] if package.has_test_tools else []
    install_pinned(session, package, "--group=test", *tools)


def pytest(session: nox.Session, package: Package, *options: str) -> None:
    # Tiny models gain nothing from threads, which would spin against those of another session.
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    session.run("pytest", "-q", str(package.folder / "tests"), *options, env=threads)


@nox.session(venv_backend="none")
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and check each package's layers and that it has no import cycle."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    for package in PACKAGES:
        contracts = package.folder / "pyproject.toml"
        session.run("lint-imports", str(contracts), "--no-cache", silent=True)


@nox.session(venv_backend="none")
def types(session: nox.Session) -> None:
    """Check the types of the source."""
    session.run("ty", "check", "--error-on-warning")


@nox.session(allow_parallel=True)
@nox.parametrize(
    "python, name, versions",  # Names, since nox reports on a parallel session in JSON.
    [
        nox.param(python, name, versions, id=f"{name}-{python}-{versions}", tags=[versions])
        for name in PACKAGES_BY_NAME
        for python in PYTHONS
        for versions in ("pinned", *RESOLUTIONS)
    ],
)
def tests(session: nox.Session, name: str, versions: str) -> None:
    """Test one package, in an environment that holds only what it declares."""
    package = PACKAGES_BY_NAME[name]
    options = select(session, package)
    if versions == "pinned":
        install_for_tests(session, package)
    else:
        # Naming shared makes its bounds direct ones too. Pytest comes later, or it is lowered.
        sources = [package.source(package.extras)] + [SHARED.source([])] * (package != SHARED)
        rebuild = [f"--refresh-package={member.distribution}" for member in (package, SHARED)]
        session.install(f"--resolution={RESOLUTIONS[versions]}", *rebuild, *sources)
        session.install("--group=test")
        if package.has_test_tools:
            session.install(f"--group={package.folder}/pyproject.toml:test-tools")
    pytest(session, package, *options)


@nox.session(venv_backend="none", allow_parallel=True)
def together(session: nox.Session) -> None:
    """Test what takes several packages, in the workspace's environment."""
    pytest(session, WORKSPACE, *select(session, WORKSPACE))


@nox.session(venv_backend="none")
def llama_server(session: nox.Session) -> None:
    """Run the `--endpoint` commands against a real llama-server on loopback."""
    if not shutil.which("llama-server"):
        session.error("there is no llama-server on the PATH: install conda-forge's llama.cpp")
    session.run("pytest", "-q", "tests/llama_server", *session.posargs)


@nox.session
def deepspeed(session: nox.Session) -> None:
    """Test the trainers under ZeRO-2 and ZeRO-3, on two CPU ranks."""
    install_for_tests(session, PACKAGES_BY_NAME["chipo-trl"])
    session.install("deepspeed>=0.20")
    files = "shared/tests/test_pair_ranks.py", "packages/chipo-trl/tests/test_deepspeed.py"
    session.run("pytest", "-q", *files, "-k", "zero", *session.posargs)


@nox.session(venv_backend="none")
def throughput(session: nox.Session) -> None:
    """Time the `--endpoint` commands against a stub, beside bare client threads."""
    for script in sorted(Path("packages").glob("*/benchmarks/server.py")):
        if not session.posargs or script.parts[1] in session.posargs:
            session.run("python", str(script))


nox.options.sessions = [
    "lint",
    "types",
    "together",
    *(f"tests({p.name}-{THIS_PYTHON}-pinned)" for p in PACKAGES),
]


@nox.session(venv_backend="none")
def gpu(session: nox.Session) -> None:
    """Run the CUDA tests and the GPU benchmarks of the named packages, or of all."""
    session.run("python", "-m", "testkit.gpu", *session.posargs)


@contextmanager
def outside(session: nox.Session) -> Generator[Path]:
    """Work in an empty folder, where neither the workspace nor its pins apply."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        yield Path(folder)


def install_wheels(session: nox.Session, package: Package, extras: str = "") -> None:
    """Build a package and shared, and install them into a new environment as a user would."""
    root = Path.cwd()
    with outside(session) as folder:
        for name in {package.distribution, SHARED.distribution}:
            options = f"--project={root}", f"--package={name}", f"--out-dir={folder}"
            session.run("uv", "build", "--quiet", "--no-sources", *options)
        session.install("--no-config", f"--find-links={folder}", package.distribution + extras)


def from_git(repository: Path, package: Package, tag: str = "") -> str:
    place = repository.resolve().as_uri() + (tag and f"@{tag}")
    return f"{package.distribution} @ git+{place}#subdirectory={package.folder.as_posix()}"


def installed(session: nox.Session) -> dict[str, str]:
    lines = session.run("uv", "pip", "list", "--format=freeze", silent=True, stderr=None, log=False)
    return dict(line.split("==") for line in lines.splitlines())


@nox.session(reuse_venv=False)
@nox.parametrize("name", parameters(PACKAGES))
def build(session: nox.Session, name: str) -> None:
    """Use one package with no extra, from its wheel and then from the last commit's git URL."""
    package = PACKAGES_BY_NAME[name]
    select(session, package)

    def use() -> None:
        with outside(session):
            session.run("python", "-c", f"from {package.module} import *")
            if package != SHARED:
                session.run(name, "--help", silent=True)

    install_wheels(session, package)
    if name in WITHOUT_TORCH and "torch" in installed(session):
        session.error(f"{name} brought torch")
    place = Path(session.virtualenv.location)
    size = sum(path.stat().st_size for path in place.glob("[lL]ib/**/*") if path.is_file())
    use()
    if package != SHARED:
        seconds = timeit.repeat(
            lambda: session.run(name, "--help", silent=True, log=False), number=1, repeat=5
        )
        session.log(f"{name}: {size / 1e6:,.0f} MB installed, --help in {min(seconds):.2f} s")

    source = from_git(Path.cwd(), package)
    with outside(session):
        session.run("uv", "pip", "uninstall", "--quiet", package.distribution, SHARED.distribution)
        session.install("--no-config", source)
    use()


@nox.session(reuse_venv=False)
@nox.parametrize("name", parameters(METHODS))
def demo(session: nox.Session, name: str) -> None:
    """Run one package's demo from its wheel, with only the extras that its README installs."""
    package = PACKAGES_BY_NAME[name]
    options = select(session, package)
    install_wheels(session, package, package.readme_extras)
    with outside(session):
        seconds = timeit.timeit(lambda: session.run(name, "demo", *options), number=1)
    session.log(f"{name}: the demo took {seconds:.0f} s")


@nox.session(reuse_venv=False)
def rehearse(session: nox.Session) -> None:
    """Release a package in a scratch clone, and install it beside another from an older tag."""
    old, new = PACKAGES_BY_NAME["poset-knorm"], PACKAGES_BY_NAME["bsa-audit"]
    root = Path.cwd()

    def git(*arguments: str) -> str:
        author = "-c", "user.name=rehearsal", "-c", "user.email=rehearsal@example.invalid"
        return session.run("git", *author, *arguments, external=True, silent=True)

    def release(package: Package) -> str:
        named = f"--package={package.distribution}"
        session.run("uv", "version", "--frozen", named, "--bump=minor")
        git("commit", "--all", "--message=Release")
        if git("show", "--name-only", "--format=").split() != [f"{package.folder}/pyproject.toml"]:
            session.error(f"releasing {package.name} changed other files")
        session.run("uv", "build", "--quiet", "--no-sources", named)
        git("tag", tag := f"{package.distribution}-v{package.metadata['project']['version']}")
        return tag

    with outside(session) as clone:
        git("clone", str(root), ".")
        tags = {package: release(package) for package in (old, SHARED, new)}
        sources = [from_git(clone, package, tag) for package, tag in tags.items()]
        with outside(session):
            session.install("--no-config", "--no-sources", *sources)
            found = {f"{name}-v{version}" for name, version in installed(session).items()}
            if missing := set(tags.values()) - found:
                session.error(f"{', '.join(missing)} was not installed")
            for package in (old, new):
                session.run("python", "-c", f"from {package.module} import *")
                session.run(package.name, "--version")


@nox.session
@nox.parametrize("script", ["speed", "claim"], ids=["speed", "claim"], tags=[["speed"], ["claim"]])
@nox.parametrize("name", parameters(METHODS))
def bench(session: nox.Session, name: str, script: str) -> None:
    """Run one benchmark: `nox -t speed -- NAME --data PATH`."""
    package = PACKAGES_BY_NAME[name]
    options = select(session, package)
    install_pinned(session, package)
    if (peers := package.folder / "benchmarks" / "requirements.txt").exists():
        session.install("-r", str(peers))
    session.run("python", str(package.folder / "benchmarks" / f"{script}.py"), *options)


@nox.session(venv_backend="none")
def pins(session: nox.Session) -> None:
    """Rewrite the `pins` group. Pass `--upgrade` or `--upgrade-package NAME` to move on."""
    path = Path("pyproject.toml")
    original = path.read_text("utf-8")
    project = tomlkit.parse(original)
    session.run("uv", "lock", success_codes=[0, 1])  # So that uv.lock remembers the old versions.
    try:
        project["dependency-groups"]["pins"] = []
        path.write_text(tomlkit.dumps(project), "utf-8")
        session.run("uv", "lock", *session.posargs)
        export = "export --all-packages --all-extras --all-groups --no-emit-workspace --no-hashes"
        lines = session.run(
            "uv", *export.split(), "--no-annotate", "--no-header", silent=True, stderr=None
        )
    finally:
        path.write_text(original, "utf-8")
    group = tomlkit.array()
    group.extend(lines.splitlines())
    project["dependency-groups"]["pins"] = group.multiline(True)
    path.write_text(tomlkit.dumps(project), "utf-8")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into `site/`, failing on any dead link."""
    sync(session, "--only-group=docs")
    pages = Path("build/docs")
    for stale in (pages, "build/source"):
        shutil.rmtree(stale, ignore_errors=True)
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree("docs", pages / "docs", ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    # The pages keep the repository's layout, so that one link works on GitHub and on the site.
    shutil.copy("README.md", pages)
    # The menu follows the README's table of pages.
    listed = re.findall(r"(?m)^\| (\[.*?\]\(docs/.*?\))", Path("README.md").read_text("utf-8"))
    entries = [f"- {link}" for link in ("[Home](README.md)", *listed)] + ["- Packages"]
    titles = {"Manual": "MANUAL", "Commands": "commands", "API": "api", "Changes": "CHANGELOG"}
    for package in METHODS:
        entries.append(f"    - [{package.name}]({package.folder.as_posix()}/README.md)")
        entries += [
            f"        - [{title}]({package.folder.as_posix()}/{file}.md)"
            for title, file in titles.items()
        ]
        target = pages / package.folder
        target.mkdir(parents=True)
        for file in [*package.folder.glob("*.md"), *package.folder.glob("*.png")]:
            shutil.copy(file, target)
        # Each README links to the file that holds its formula.
        shutil.copytree(package.folder / "src", target / "src", ignore=compiled)
        api = [f"# {package.module}", *(f"::: {name}" for name in package.public_names)]
        (target / "api.md").write_text("\n\n".join(api), "utf-8")
    (pages / "SUMMARY.md").write_text("\n".join(entries), "utf-8")
    for package in PACKAGES:  # One tree of all the source, for the generated pages.
        shutil.copytree(package.folder / "src", "build/source", dirs_exist_ok=True)
    folders = [str(pages / package.folder) for package in METHODS]
    session.run("python", "docs/command_reference.py", *folders, env={"PYTHONPATH": "build/source"})
    session.run("zensical", "build", "--strict", "--clean", env={"PYTHONPATH": "docs"})
