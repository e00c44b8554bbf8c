//! What an ordinary program has in the jail, and where that ends.

use std::{fs, net::TcpListener, os::unix::net::UnixListener, path::Path};

use crate::support::*;

/// A world whose worker is `code`, started by this manifest. The run fails with what the code passes to `report`.
fn program(code: &str, manifest: &str) -> World {
    let report = "def report(*facts): greet(); finish('failed', ' '.join(map(str, facts)))";
    let world = World::new().script([say("Done.")]).puppet("blind", &[report, code]);
    fs::write(world.path("worker.toml"), manifest).unwrap();
    world
}

const ON_SYSTEM_PYTHON: &str = "command = ['/usr/bin/python3', './worker.py']\n";

#[track_caller]
fn assert_reports(world: &World, expected: &str) {
    assert_has(text(&world.run(&[]).exits(1).stopped()["error"]["message"]), expected);
}

/// Starts a run as on a machine that allows no user namespace. The limit is set inside one of the test's own.
fn start_without_namespaces(world: &World) -> Live {
    let script = "echo 0 > /proc/sys/user/max_user_namespaces; exec \"$0\" run --json Go.";
    let mut command = world.program("unshare");
    command.args(["--map-root-user", "sh", "-ec", script, env!("CARGO_BIN_EXE_turnhost")]);
    Live::start(command)
}

fn private_folders(world: &World) -> usize {
    fs::read_dir(world.home().join("workers")).unwrap().count()
}

#[test]
#[ignore = "needs python3"]
fn an_ordinary_program_has_an_event_loop_threads_a_home_and_its_variables() {
    let code = r#"
import asyncio, getpass, pathlib, shutil, sqlite3, tempfile
async def in_threads(): return sum(await asyncio.gather(*(asyncio.to_thread(len, "ab") for _ in range(4))))
with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
    file.write(b"unnamed"); file.truncate(2)
    pathlib.Path(folder, "draft").write_text("long draft"); pathlib.Path(folder, "draft").write_text("kept")
    settings = pathlib.Path.home() / ".config" / "app"
    settings.mkdir(parents=True)
    shutil.copy(f"{folder}/draft", f"{folder}/copy"); pathlib.Path(folder, "touched").touch()
    assert sorted(os.listdir(shutil.copytree(folder, settings / "all"))) == ["copy", "draft", "touched"]
    shutil.move(f"{folder}/draft", settings)
sqlite3.connect("state.db").execute("create table t (a)")
names = sorted(set(os.environ) - {"LC_CTYPE"})
report(asyncio.run(in_threads()), (settings / "draft").read_text(), sorted(os.listdir()), getpass.getuser(), names,
       os.environ["GREETING"])"#;
    let world =
        program(code, &format!("{ON_SYSTEM_PYTHON}env = {{ GREETING = 'a=b \"c\"' }}")).env("PLANTED", "x");
    let expected = "8 kept ['.config', 'state.db'] worker ['GREETING', 'HOME', 'TMPDIR', 'USER'] a=b \"c\"";
    LEVELS.into_iter().fold(world, |world, level| {
        let world = world.env("TURNHOST_SANDBOX_LEVEL", level);
        assert_reports(&world, expected);
        assert_eq!(private_folders(&world), 0);
        world
    });
}

#[test]
#[ignore = "needs python3"]
fn an_ordinary_program_has_no_network_child_or_file_but_its_own() {
    let code = r#"
import socket
top, port = os.environ["TOP"], int(os.environ["PORT"])
near, far = socket.socketpair()
open("own", "w").close()
worked = []
for attempt in [
    "open('own', 'a')", "near.send(b'x')", "open(top + '/work/notes')", "open(top + '/work/notes', 'a')",
    "open(top + '/work/new', 'w')", "os.truncate(top + '/work/notes', 0)", "os.link(top + '/work/notes', 'link')",
    "os.rename(top + '/work/notes', 'moved')", "os.rename('own', top + '/work/own')", "os.listdir('..')",
    "os.listdir('../..')", "open(top + '/home/config.toml')", "os.symlink(top, 'top')", "os.mkfifo('fifo')",
    "socket.create_connection(('127.0.0.1', port))", "socket.socket(socket.AF_UNIX)", "near.connect(top + '/socket')",
    "near.bind('\\0name')", "socket.socketpair(type=socket.SOCK_DGRAM)", "socket.send_fds(near, [b'x'], [0])",
    "os.fork()", "os.posix_spawn(sys.executable, ['python3', '-V'], {})",
]:
    try: eval(attempt); worked.append(attempt)
    except OSError: pass
before = os.stat(top + '/work/notes')
os.chmod(top + '/work/notes', 0o777); os.utime(top + '/work/notes', (1, 1))
assert os.stat(top + '/work/notes') == before
report(worked)"#;
    let world = program(code, "").config("# Private.");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let _socket = UnixListener::bind(world.path("socket")).unwrap();
    let (top, port) = (world.path("").display().to_string(), server.local_addr().unwrap().port());
    let manifest = format!("{ON_SYSTEM_PYTHON}env = {{ TOP = '{top}', PORT = '{port}' }}");
    fs::write(world.path("worker.toml"), manifest).unwrap();
    fs::write(world.workspace().join("notes"), "private").unwrap();
    assert_reports(&world, r#"["open('own', 'a')", "near.send(b'x')"]"#);
    assert_eq!(world.read("notes"), "private");
}

#[test]
#[ignore = "needs python3"]
fn a_workers_files_are_bounded_however_it_keeps_them() {
    let mapped = "import ctypes; libc = ctypes.CDLL(None)\nfor _ in range(9):\n    with tempfile.TemporaryFile() as file:\n        \
                  file.write(b'x'); file.flush(); libc.mmap(None, 1, 1, 1, file.fileno(), 0)";
    for keep in [
        "for name in range(9): open(str(name), 'wb').truncate(4 << 20)",
        "open('large', 'wb').truncate(31 << 20)\nfor name in range(300): open(str(name), 'wb')",
        "held = [tempfile.TemporaryFile() for _ in range(9)]\nfor file in held: file.truncate(4 << 20)",
        mapped,
    ] {
        let world = program(&format!("import tempfile; greet()\n{keep}\ntime.sleep(999)"), ON_SYSTEM_PYTHON);
        for start in [|world: &World| world.start(&[]), start_without_namespaces] {
            let mut live = start(&world);
            assert_has(text(&live.until("worker.faulted")["cause"]), "more than 32 MiB of files");
            live.crash();
        }
    }
    let code = "file = open('large', 'wb'); file.truncate(31 << 20); time.sleep(0.2)\n\
                try: file.truncate(33 << 20)\nexcept OSError as error: report(error)";
    assert_reports(&program(code, ON_SYSTEM_PYTHON), "File too large");
}

#[test]
#[ignore = "needs python3, and a temporary folder on a disk"]
fn files_that_cannot_be_measured_meet_a_quota_or_else_a_limit_on_writes() {
    let code = r#"
import ctypes, tempfile
for count in range(4):
    with tempfile.TemporaryFile(buffering=0) as file:
        try:
            for _ in range(160): file.write(bytes(1 << 16))
        except OSError as error: report(count, error.strerror)
        ctypes.CDLL(None).mmap(None, 1, 1, 1, file.fileno(), 0)
report("all fitted")"#;
    assert_reports(&program(code, ON_SYSTEM_PYTHON), "3 No space left on device");

    let code = r#"
greet()
with open("file", "wb", buffering=0) as file:
    for _ in range(17): file.seek(0); file.write(bytes(16 << 20)); os.fsync(file.fileno())
time.sleep(999)"#;
    let world = program(code, ON_SYSTEM_PYTHON);
    let mut live = start_without_namespaces(&world);
    assert_has(text(&live.until("worker.faulted")["cause"]), "writing more than 256 MiB to disk");
    live.crash();
}

#[test]
#[ignore = "needs python3"]
fn the_folder_that_a_killed_host_leaves_goes_at_the_next_start_or_gc() {
    let world = program(
        "open('note', 'w').write('left' + 'over'); greet(); request('model', keep=1, append=[]); input()",
        ON_SYSTEM_PYTHON,
    );
    let start = || {
        let mut live = start_without_namespaces(&world);
        live.until("model.completed");
        live
    };
    let (first, second) = (start(), start());
    world.cli(&["gc"]).exits(0);
    assert_eq!(world.files_with("leftover").len(), 2, "the folder of a live worker stays");
    first.crash();
    let third = start();
    assert_eq!(private_folders(&world), 2);
    second.crash();
    third.crash();
    world.cli(&["gc"]).exits(0);
    assert_eq!(private_folders(&world), 0);
}

#[test]
#[ignore = "needs Debian's python3, perl, tzdata and ca-certificates"]
fn the_systems_time_zones_certificates_media_types_and_perl_modules_are_there() {
    let code = r#"
import datetime, mimetypes, sitecustomize, ssl, zoneinfo
offset = datetime.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Kolkata")).utcoffset()
report(offset, mimetypes.guess_type("a.png")[0], len(ssl.create_default_context().get_ca_certs()) > 0)"#;
    assert_reports(&program(code, ON_SYSTEM_PYTHON), "5:30:00 image/png True");

    let world = program("", "command = ['/usr/bin/perl', './loop.pl']");
    let code =
        "use strict; use JSON::PP; use POSIX; use File::Temp 'tempdir'; die encode_json([-d tempdir()]);";
    fs::write(world.path("loop.pl"), code).unwrap();
    assert_reports(&world, "[1] at ");
}

/// A project with a package `NAME` and a key beside it. Its editable install is by `backend`.
fn project(world: &World, name: &str, sources: &str, backend: &str) {
    let (top, package) = (world.path(name), world.path(name).join(sources).join(name));
    fs::create_dir_all(&package).unwrap();
    fs::write(package.join("__init__.py"), format!("from .part import WORD  # {name}")).unwrap();
    fs::write(package.join("part.py"), format!("WORD = '{name}'")).unwrap();
    fs::write(top.join(".env"), "KEY=1").unwrap();
    let tool = backend.split('.').next().unwrap();
    let settings = format!(
        "[build-system]\nrequires = ['{tool}']\nbuild-backend = '{backend}'\n[project]\nname = '{name}'\nversion = '1'"
    );
    fs::write(top.join("pyproject.toml"), settings).unwrap();
}

#[test]
#[ignore = "needs TEST_UV, TEST_SDK_PYTHON and PyPI"]
fn a_virtual_environment_has_its_packages_and_the_code_of_its_editable_installs() {
    let code = r#"
import copied, flat, mapped, nested
def is_open(name):
    try: return bool(open(f"{os.path.dirname(__file__)}/{name}/.env"))
    except OSError: return False
report(copied.WORD, flat.WORD, mapped.WORD, nested.WORD, [name for name in ("flat", "mapped") if is_open(name)])"#;
    let world = program(code, "command = ['./.venv/bin/python', './worker.py']");
    project(&world, "copied", "", "hatchling.build");
    project(&world, "flat", "", "hatchling.build");
    project(&world, "mapped", "", "setuptools.build_meta");
    project(&world, "nested", "src", "setuptools.build_meta");
    let (uv, python) = (std::env::var("TEST_UV").unwrap(), std::env::var("TEST_SDK_PYTHON").unwrap());
    let install = format!("{uv} pip install -q --system-certs -p .venv ./copied -e flat -e mapped -e nested");
    world.as_user(&format!("cd ..; {uv} venv -q --no-python-downloads -p {python} .venv; {install}"));
    assert_reports(&world, "copied flat mapped nested []");

    // The standard library's kind, with a copy of the interpreter, and found on PATH.
    world.as_user(&format!("cd ..; {python} -m venv --clear --copies --without-pip .venv; {install}"));
    fs::write(world.path("worker.toml"), "command = ['python', './worker.py']").unwrap();
    let path = std::env::join_paths([&world.path(".venv/bin"), Path::new("/usr/bin"), Path::new("/bin")]);
    assert_reports(&world.env("PATH", path.unwrap()), "copied flat mapped nested []");
}

#[test]
fn a_manifests_variables_follow_the_rules_for_env() {
    let key = "sk-ant-0123456789abcdef";
    for (env, cause) in [
        ("TURNHOST_HOME = 'x'".to_owned(), "reserved for the host"),
        ("'A-B' = 'x'".to_owned(), "not a valid name"),
        ("A = \"x\\ny\"".to_owned(), "control character"),
        ("A = 1".to_owned(), "line 2"),
        (format!("A = '{}'", "x".repeat(8193)), "8 KiB"),
        (format!("A = 'Bearer {key}'"), "the host's own secrets"),
    ] {
        let world = program("", &format!("command = ['/bin/sh']\nenv = {{ {env} }}"));
        let ran = world.env("ANTHROPIC_API_KEY", key).run(&[]);
        assert!(!ran.stderr.contains(key));
        ran.refused(&["worker.toml", cause]);
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_bundle_with_variables_runs_in_a_process() {
    let code = r#"turnhost.listen(() => turnhost.send({ finish: { claim: "failed", reason: process.env.WORD } }));
        turnhost.send({ hello: { name: "probe", version: "1", checkpoint_schema: "", features: [] } });"#;
    let world = program("", "javascript = 'loop.js'\nenv = { WORD = 'from the manifest' }");
    fs::write(world.path("loop.js"), code).unwrap();
    assert_reports(&world, "from the manifest");
    world.run(&["--isolation", "wasm"]).refused(&["worker.toml:process"]);
}

#[test]
#[ignore = "needs python3, and takes a minute"]
fn a_start_that_passes_its_time_limit_is_named() {
    let world = program("time.sleep(999)", ON_SYSTEM_PYTHON);
    let mut live = world.start(&[]);
    assert_has(text(&live.until("worker.faulted")["cause"]), "the 60 s that its start-up may take");
    live.crash();
}
