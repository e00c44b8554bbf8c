//! Commands reach each other's sockets at both levels and on every kernel, and no outside process's.

use std::{
    io::ErrorKind,
    net::{TcpListener, TcpStream},
    os::unix::net::UnixListener,
    time::Duration,
};

use crate::support::*;

fn at(level: &str) -> World {
    World::new().env("TURNHOST_SANDBOX_LEVEL", level)
}

#[test]
fn unix_sockets_of_their_own_work() {
    let program = python(
        "import multiprocessing as m, os, socket, threading
if __name__ == '__main__':
    with m.Manager() as manager:
        shared = manager.list()
        child = m.get_context('forkserver').Process(target=shared.append, args=('managed',))
        child.start(); child.join()
        print(*shared)
    os.mkdir('folder'); os.chdir('folder'); os.umask(0o077)
    for kind in socket.SOCK_STREAM, socket.SOCK_SEQPACKET:
        server = socket.socket(socket.AF_UNIX, kind)
        server.bind('first'); server.listen(0); os.rename('first', 'second')
        def send():
            client = socket.socket(socket.AF_UNIX, kind)
            client.connect('../folder/second'); client.send(b'x')
        # More than the backlog holds, so some have to wait.
        for _ in range(4): threading.Thread(target=send).start()
        print(server.getsockname(), oct(os.stat('second').st_mode), *(server.accept()[0].recv(1) for _ in range(4)))
        server.close()
        print(os.strerror(socket.socket(socket.AF_UNIX, kind).connect_ex('second')))",
    );
    for level in LEVELS {
        let round = "first 0o140700 b'x' b'x' b'x' b'x'\nConnection refused\n";
        assert_eq!(
            at(level).commands(&[&program]).run(&[]).exits(0).outputs(),
            [format!("managed\n{round}{round}")]
        );
    }
}

#[test]
fn an_outside_socket_stays_closed_even_in_the_place_of_their_own() {
    let program = python(
        "import os, socket
def reaches(path): return socket.socket(socket.AF_UNIX).connect_ex(path) == 0
server = socket.socket(socket.AF_UNIX)
server.bind('own'); os.rename('own', 'moved'); os.link('outside', 'own'); server.listen()
os.symlink('outside', 'link')
print(*map(reaches, ['moved', 'own', 'outside', 'link']))",
    );
    for level in LEVELS {
        let world = at(level);
        let path = world.workspace().join("outside");
        let outside = UnixListener::bind(&path).unwrap();
        let failing = format!(
            "python3 -c \"import socket; socket.socket(1).connect('outside')\" || ! echo Cannot connect to {}",
            path.display()
        );
        let outputs = world.commands(&[&program, &failing]).run(&[]).exits(0).outputs();
        assert_eq!(outputs[0], "True False False False\n");
        assert_has(&outputs[1], "only the sockets that this session's own commands listen on");
        outside.set_nonblocking(true).unwrap();
        assert_eq!(outside.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn servers_have_a_loopback_of_their_own() {
    for level in LEVELS {
        // The user's own server has the same port.
        let users = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = users.local_addr().unwrap().port();
        let program = python(&format!(
            "import asyncio, errno, socket
def result(code): return errno.errorcode.get(code, 'connected')
print(result(socket.socket().connect_ex(('127.0.0.1', {port}))))
server = socket.create_server(('', {port}))
print(server.getsockname())
try: socket.create_server(('127.0.0.1', {port}))
except OSError as error: print(result(error.errno))
client = socket.create_connection(('localhost', {port}))
accepted = server.accept()[0]
client.close()
try:
    while True: accepted.send(bytes(65536))
except ConnectionError: print('noticed')
server.close()
print(result(socket.socket().connect_ex(('127.0.0.1', {port}))))
async def main():
    async def greet(reader, writer): writer.write(b'hello'); writer.close()
    await asyncio.start_server(greet, ['0.0.0.0', '::'], {port})
    for host in '127.0.0.1', '::1':
        reader, writer = await asyncio.open_connection(host, {port})
        print(await reader.read())
asyncio.run(main())"
        ));
        let expected = format!(
            "ECONNREFUSED\n('0.0.0.0', {port})\nEADDRINUSE\nnoticed\nECONNREFUSED\nb'hello'\nb'hello'\n"
        );
        assert_eq!(at(level).commands(&[&program]).run(&[]).exits(0).outputs(), [expected], "{level}");
        users.set_nonblocking(true).unwrap();
        assert_eq!(users.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn without_a_namespace_no_connection_crosses_in_either_direction() {
    let users = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = users.local_addr().unwrap().port();
    let program = python(&format!(
        "import errno, os, socket, sys, time
# This request removes the key for every IPv4 peer.
removal = socket.AF_INET.to_bytes(2, sys.byteorder).ljust(128, bytes(1)) + bytes([1]) + bytes(87)
for option in 14, 32:
    try: socket.socket().setsockopt(socket.IPPROTO_TCP, option, removal)
    except OSError as error: print(errno.errorcode[error.errno])
for attempt in (
    lambda: socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {port})),
    lambda: socket.socket(socket.AF_INET6).connect(('::ffff:127.0.0.1', {port})),
    lambda: socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'lo'),
):
    try: attempt(); print('allowed')
    except OSError: pass
server = socket.socket(); server.listen()
open('draft', 'w').write(f'{{server.getsockname()[1]}} ' + os.environ['HTTP_PROXY'].split(':')[2]); os.rename('draft', 'ports')
while not os.path.exists('tried'): time.sleep(0.05)
print(server.getsockname()[0])"
    ));
    let world = at("reduced").commands(&[&program]);
    let live = world.start(&["--allow-host", "example.invalid"]);
    world.wait_for_file("ports");
    for port in world.read("ports").split(' ') {
        let address = ([127, 0, 0, 1], port.parse().unwrap()).into();
        assert!(TcpStream::connect_timeout(&address, Duration::from_millis(500)).is_err());
    }
    std::fs::write(world.workspace().join("tried"), "").unwrap();
    assert_eq!(live.finish().exits(0).outputs(), ["ENOPROTOOPT\nENOPROTOOPT\n127.0.0.1\n"]);
    users.set_nonblocking(true).unwrap();
    assert_eq!(users.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn interfaces_can_be_listed_as_dev_servers_do() {
    let list = "python3 -c 'import ctypes, socket; print(ctypes.CDLL(None).getifaddrs(ctypes.byref(ctypes.c_void_p())), socket.if_nameindex()[0])'";
    for level in LEVELS {
        assert_eq!(at(level).commands(&[list]).run(&[]).exits(0).outputs(), ["0 (1, 'lo')\n"], "{level}");
    }
}

#[test]
fn hoarded_sockets_leave_the_supervisor_able_to_watch_and_kill() {
    let hoard = python(
        "import os, socket, threading, time
threading.stack_size(1 << 16)
server = socket.socket(socket.AF_UNIX); server.bind('full'); server.listen(0)
for number in range(150):
    socket.socket().close()
    socket.socket(socket.AF_UNIX).bind(f'file-{number}')
    threading.Thread(target=socket.socket(socket.AF_UNIX).connect_ex, args=['full'], daemon=True).start()
print('hoarded', flush=True)
os.system('for _ in $(seq 30); do sleep 999 & done; wait')",
    );
    for level in LEVELS {
        let world = at(level).config("sandbox.max_processes = 20").commands(&[&hoard, "echo alive"]);
        let mut host = world.program("prlimit");
        host.args(["--nofile=200", env!("CARGO_BIN_EXE_turnhost"), "run", "--json", "Go."]);
        let outputs = Live::start(host).finish().exits(0).outputs();
        assert!(
            outputs[0].starts_with("hoarded") && outputs[0].contains("sandbox.max_processes"),
            "{outputs:?}"
        );
        assert_eq!(outputs[1], "alive\n");
    }
}

/// The output of a program, when the host has these limits on descriptors.
fn with_descriptors(level: &str, limits: &str, program: &str) -> String {
    let world = at(level).commands(&[&python(program)]);
    let mut host = world.program("prlimit");
    host.args([&format!("--nofile={limits}"), env!("CARGO_BIN_EXE_turnhost"), "run", "--json", "Go."]);
    Live::start(host).finish().exits(0).outputs().remove(0)
}

#[test]
fn many_connections_can_wait_and_commands_keep_the_hosts_limit() {
    let program = "import resource, socket, threading, time
print(resource.getrlimit(resource.RLIMIT_NOFILE))
threading.stack_size(1 << 16)
server = socket.socket(socket.AF_UNIX); server.bind('full'); server.listen(0)
results = []
def connect(client): results.append(client.connect_ex('full'))
threads = [threading.Thread(target=connect, args=[socket.socket(socket.AF_UNIX)]) for _ in range(200)]
for thread in threads: thread.start()
time.sleep(0.5)
server.listen(256)
for thread in threads: thread.join()
print(set(results))";
    for level in LEVELS {
        assert_eq!(with_descriptors(level, "1024:4096", program), "(1024, 4096)\n{0}\n", "{level}");
    }
}

#[test]
fn a_waiting_connection_heeds_its_timeout_and_signals() {
    let program = python(
        "import ctypes, errno, os, select, signal, socket, struct, threading, time
server = socket.socket(socket.AF_UNIX); server.bind('full'); server.listen(0)
socket.socket(socket.AF_UNIX).connect('full')
tcp = socket.create_server(('127.0.0.1', 0), backlog=0)
first = socket.create_connection(tcp.getsockname())
select.select([tcp], [], [])
for family, address in (socket.AF_UNIX, 'full'), (socket.AF_INET, tcp.getsockname()):
    client = socket.socket(family)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack('ll', 0, 100000))
    print(errno.errorcode[client.connect_ex(address)])
# Python's own connect hides an interruption.
libc = ctypes.CDLL(None, use_errno=True)
def connect():
    client = socket.socket(socket.AF_UNIX)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    failed = libc.connect(client.fileno(), struct.pack('H', socket.AF_UNIX) + b'full', 6)
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(errno.errorcode[ctypes.get_errno()] if failed else 'connected')
signal.signal(signal.SIGALRM, lambda *_: None)
connect()
signal.siginterrupt(signal.SIGALRM, False)
if os.fork() == 0: time.sleep(0.5); server.accept(); os._exit(0)
connect()
signal.siginterrupt(signal.SIGALRM, True)
threading.Thread(target=time.sleep, args=[999], daemon=True).start()
connect()",
    );
    for level in LEVELS {
        let outputs = at(level).commands(&[&program]).run(&[]).exits(0).outputs();
        assert_eq!(outputs, ["EAGAIN\nEINPROGRESS\nEINTR\nconnected\nEINTR\n"], "{level}");
    }
}

#[test]
fn sockets_that_the_supervisor_has_let_go_of_still_work() {
    let program = "import errno, socket
server = socket.socket()
clients = [socket.socket() for _ in range(80)]
server.bind(('127.0.0.1', 8000)); server.listen(100)
print({client.connect_ex(('127.0.0.1', 8000)) for client in clients}, server.accept()[1][0])
try: clients[0].listen()
except OSError as error: print(errno.errorcode[error.errno])";
    assert_eq!(with_descriptors("reduced", "200", program), "{0} 127.0.0.1\nEINVAL\n");
}

#[test]
fn a_path_that_means_two_files_leads_to_no_outside_socket() {
    let program = python(
        "import os, socket
here = os.getcwd()
os.symlink('/proc/self/cwd', 'link'); os.makedirs('.' + here)
server = socket.socket(socket.AF_UNIX); server.bind(f'link{here}/s'); server.listen()
print(*(socket.socket(socket.AF_UNIX).connect_ex(path) == 0 for path in [f'.{here}/s', 's']))",
    );
    for level in LEVELS {
        let world = at(level).commands(&[&program]);
        let outside = UnixListener::bind(world.workspace().join("s")).unwrap();
        assert_eq!(world.run(&[]).exits(0).outputs(), ["True False\n"], "{level}");
        outside.set_nonblocking(true).unwrap();
        assert_eq!(outside.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn a_closed_servers_port_is_free_when_an_outside_process_has_its_real_one() {
    let program = python(
        "import errno, os, socket, time
server = socket.create_server(('127.0.0.1', 0)); address = server.getsockname(); server.close()
open('draft', 'w').write(str(address[1])); os.rename('draft', 'port')
while not os.path.exists('taken'): time.sleep(0.05)
print(errno.errorcode[socket.socket().connect_ex(address)])
server = socket.create_server(address)
print(socket.socket().connect_ex(address))",
    );
    let world = at("reduced").commands(&[&program]);
    let live = world.start(&[]);
    world.wait_for_file("port");
    // If this fails, another process has the port, which does as well.
    let _outside = TcpListener::bind(format!("127.0.0.1:{}", world.read("port")));
    std::fs::write(world.workspace().join("taken"), "").unwrap();
    assert_eq!(live.finish().exits(0).outputs(), ["ECONNREFUSED\n0\n"]);
}

#[test]
fn what_the_reduced_level_lacks_is_named_with_its_remedy() {
    let lock = "python3 -c 'import multiprocessing as m; m.Lock()'";
    let cases = [
        (lock, "add /dev/shm to the setting `sandbox.writable`"),
        ("python3 -c 'from multiprocessing.shared_memory import *; SharedMemory(None, True, 1)'", "/dev/shm"),
        ("python3 -c 'import socket; socket.socket(type=socket.SOCK_DGRAM)'", "only TCP"),
        ("python3 -c 'import socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)'", "a stream socket"),
        ("python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(b\"\\0name\")'", "with a path"),
        ("python3 -c 'import pty; pty.openpty()'", "no terminals"),
    ];
    let outputs = at("reduced").commands(&cases.map(|(command, _)| command)).run(&[]).exits(0).outputs();
    assert_eq!(outputs.len(), cases.len());
    outputs.iter().zip(cases).for_each(|(output, (_, remedy))| assert_has(output, remedy));
    let world = at("reduced").config("sandbox.writable = ['/dev/shm']").commands(&[lock]);
    assert_eq!(world.run(&[]).exits(0).statuses(), ["ok"]);
}
