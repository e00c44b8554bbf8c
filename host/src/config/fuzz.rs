//! Fuzzes the settings file, and the address of a PostgreSQL store.

use std::path::Path;

#[cfg(feature = "postgres")]
use turnhost_checkpoints::PostgresAddress;

use super::file::ConfigFile;
use crate::fuzz::Parser;

pub(crate) const SETTINGS: Parser = Parser {
    seeds: &[
        b"worker = 'lean'\nallow_hosts = ['a.example']\nrules = [{ tool = 'shell', action = 'ask' }]\n",
        b"[sandbox]\nmax_snapshot_files = 9\n[webhooks.app]\nurl = 'http://a.example'\nsecret_env = 'A'\n",
        b"[providers.own]\napi_key = 'a'\n[profiles.own]\nwroker = 1\n",
        b"\xff\xfem\0o\0d\0e\0l\0=\x001\0",
    ],
    check: settings,
};

fn settings(bytes: &[u8]) {
    if let Err(error) = ConfigFile::parse(Path::new("config.toml"), bytes) {
        assert!(error.to_string().contains("config.toml"), "{error}");
    }
}

/// An input is what follows the start of a password.
#[cfg(feature = "postgres")]
pub(crate) const POSTGRES_ADDRESSES: Parser = Parser {
    seeds: &[
        b"@localhost:5432/runs",
        b"%40/?@a.example,[::1]:6432/runs?sslmode=pin&sslrootcert=%2Fcert.pem&connect_timeout=5",
        b"@/runs?host=/run/postgresql&sslmode=disable",
        b"@more@a.example/runs?sslmode=prefer",
    ],
    check: postgres_addresses,
};

#[cfg(feature = "postgres")]
fn postgres_addresses(bytes: &[u8]) {
    const PASSWORD: &str = "planted-password";
    let text = String::from_utf8_lossy(bytes);
    _ = PostgresAddress::parse(&format!("postgres://{text}"), Some(PASSWORD));
    let shown = match PostgresAddress::parse(&format!("postgres://user:{PASSWORD}{text}"), None) {
        Ok(address) => address.to_string(),
        Err(problem) => problem,
    };
    let is_elsewhere = percent_encoding::percent_decode(bytes).decode_utf8_lossy().contains(PASSWORD);
    assert!(!shown.contains(PASSWORD) || is_elsewhere || !text.contains('@'), "{shown}");
}
