//! A real PostgreSQL server of a test's own, on the loopback, with a password and a certificate.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex, Weak},
};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::{Live, wait_until};

/// It holds characters that a URL must escape.
pub const PASSWORD: &str = "open@sesame/42";
pub const PASSWORD_IN_URL: &str = "open%40sesame%2F42";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    folder: TempDir,
    pub port: u16,
    address: &'static str,
    process: Option<Child>,
}

impl Postgres {
    /// One server for all tests that are running and leave it up. Each needs a database or a schema of its own.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Postgres>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap();
        let server = shared.upgrade().unwrap_or_else(|| Arc::new(Self::new()));
        *shared = Arc::downgrade(&server);
        server
    }

    pub fn new() -> Self {
        Self::listening_on("127.0.0.1")
    }

    /// Only for a network namespace of the test's own.
    pub fn on_every_address() -> Self {
        Self::listening_on("0.0.0.0")
    }

    fn listening_on(address: &'static str) -> Self {
        let folder = tempfile::Builder::new().prefix("turnhost-postgres").tempdir().unwrap();
        let mut server = Self { folder, port: free_port(), address, process: None };
        let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
        for (name, text) in [("password", PASSWORD), ("cert.pem", &certificate), ("key.pem", &key)] {
            fs::write(server.path(name), text).unwrap();
            fs::set_permissions(server.path(name), PermissionsExt::from_mode(0o600)).unwrap();
        }
        for name in ["", "password", "cert.pem", "key.pem"].into_iter().filter(|_| geteuid().is_root()) {
            chown(server.path(name), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let flags = "-D data -U turnhost --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync";
        let made = server.program("initdb").args(flags.split(' ')).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        fs::write(server.path("data/pg_hba.conf"), "host all all all scram-sha-256").unwrap();
        server.start();
        server
    }

    pub fn start(&mut self) {
        let log = fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let flags = "-D data -c unix_socket_directories= -c max_connections=300 -c ssl=on \
                     -c ssl_cert_file=../cert.pem -c ssl_key_file=../key.pem";
        let mut process = self
            .program("postgres")
            .args(flags.split(' '))
            .args(["-h", self.address])
            .stderr(log)
            .spawn()
            .unwrap();
        wait_until("PostgreSQL is up", || {
            assert!(
                process.try_wait().unwrap().is_none(),
                "{}",
                fs::read_to_string(self.path("log")).unwrap()
            );
            self.program("pg_isready").args(["-q", "-d", "postgres"]).status().unwrap().success()
        });
        self.process = Some(process);
    }

    /// Stops it with no checkpoint, so that it must recover from its log.
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = kill_process(Pid::from_child(&process), Signal::QUIT);
            let _ = process.wait();
        }
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://turnhost:{PASSWORD_IN_URL}@localhost:{}/{database}", self.port)
    }

    /// Makes a database, and gives its name.
    pub fn database(&self) -> String {
        let name = format!("d{}", getrandom::u64().unwrap());
        self.sql("postgres", &format!("CREATE DATABASE {name}"));
        name
    }

    /// Restarts it with a certificate such as its manual makes: self-signed, marked as a CA, and with no
    /// alternative name.
    pub fn use_openssl_certificate(&mut self) {
        let flags =
            "req -new -x509 -days 365 -nodes -text -out cert.pem -keyout key.pem -subj /CN=db.example";
        let made =
            Command::new("openssl").args(flags.split(' ')).current_dir(self.folder.path()).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        self.crash();
        self.start();
    }

    /// Starts a PgBouncer in front of it, with its default settings apart from the mode. Gives its port too.
    pub fn pooler(&self, mode: &str) -> (Live, u16) {
        let port = free_port();
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\npool_mode = {mode}\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {port}.users\n",
            self.port
        );
        fs::write(self.path(&format!("{port}.ini")), settings).unwrap();
        fs::write(self.path(&format!("{port}.users")), format!("\"turnhost\" \"{PASSWORD}\"\n")).unwrap();
        let mut command =
            self.program(&std::env::var("TEST_PGBOUNCER").expect("tests/postgres/setup prints it"));
        command.arg(format!("{port}.ini"));
        let pooler = Live::start(command);
        wait_until("PgBouncer is up", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        (pooler, port)
    }

    /// Loads what `pg_dump` wrote.
    pub fn restore(&self, database: &str, dump: &Path) {
        let mut psql = self.program("psql");
        psql.args(["-Xq", "-v", "ON_ERROR_STOP=1", "-d", database]).stdin(fs::File::open(dump).unwrap());
        let output = psql.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    pub fn certificate(&self) -> PathBuf {
        self.path("cert.pem")
    }

    /// Runs `statement` in the default profile's schema, and gives its rows as lines.
    #[track_caller]
    pub fn sql(&self, database: &str, statement: &str) -> String {
        let mut psql = self.program("psql");
        psql.env("PGOPTIONS", "-c search_path=turnhost_sandboxed")
            .args(["-XAtq", "-d", database, "-c", statement]);
        let output = psql.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn program(&self, name: &str) -> Command {
        let folder =
            std::env::var_os("TEST_POSTGRES_BIN").expect("tests/postgres/setup prints TEST_POSTGRES_BIN");
        let mut command = Command::new(PathBuf::from(folder).join(name));
        command.env_clear().current_dir(self.folder.path()).stdin(Stdio::null());
        command.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGUSER", "turnhost"),
            ("PGPASSWORD", PASSWORD),
            ("PGSSLMODE", "disable"),
        ]);
        command.env("PGPORT", self.port.to_string());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

/// Below the ports that the kernel hands out, so that no connection takes it during a restart.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| 20_000 + (getrandom::u32().unwrap() % 10_000) as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
