//! A `postgres://` URL: where the database is, and how to trust it.

use std::{fmt, net::IpAddr, path::PathBuf};

use percent_encoding::percent_decode_str;
use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{fault::cause, tls::Trust};

/// Where a PostgreSQL database is. It prints without its password.
#[derive(Clone)]
pub struct PostgresAddress {
    pub(super) config: Config,
    trust: Trust,
}

impl PostgresAddress {
    /// Parses `url`, with `password` for the case that it has none. The error never quotes a password.
    ///
    /// TLS is used unless the URL says `sslmode=disable`, or says nothing and names this machine. It checks the
    /// server's certificate and name, unless `sslmode` is `pin` or `no-verify`.
    pub fn parse(url: &str, password: Option<&str>) -> Result<Self, String> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(
                "give a URL such as postgres://USER:PASSWORD@HOST/DATABASE, or unset it to use SQLite".into(),
            );
        }
        // With a second `@`, part of the password would pass for the host's name, and be shown.
        let (login, rest) = url.split_at(url.find('@').unwrap_or(0));
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        if rest.matches('@').count() > 1 || login.contains('?') && login.contains('=') {
            return Err("write `@` and `?` in a name or password as %40 and %3F".into());
        }
        let mut mode = None;
        let mut roots = None;
        let mut others = Vec::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", name)) => mode = Some(name),
                Some(("sslrootcert", path)) => roots = Some(percent_decode_str(path).decode_utf8_lossy()),
                _ => others.push(pair),
            }
        }
        let mut config: Config =
            format!("{login}{location}?{}", others.join("&")).parse().map_err(|error| cause(&error))?;
        if config.get_hosts().is_empty() {
            return Err(
                "the URL names no host; give one, or a socket's folder as ?host=/run/postgresql".into()
            );
        }
        let is_private =
            roots.is_none() && config.get_hostaddrs().is_empty() && config.get_hosts().iter().all(is_local);
        let file = roots.filter(|path| path != "system").map(|path| PathBuf::from(&*path));
        let trust = match (mode.unwrap_or(if is_private { "disable" } else { "verify-full" }), file) {
            ("disable", _) => Trust::NoTls,
            ("require" | "verify-ca" | "verify-full", None) => Trust::SystemRoots,
            ("require" | "verify-ca" | "verify-full", Some(file)) => Trust::Roots(file),
            ("pin", Some(file)) => Trust::Pinned(file),
            ("pin", None) => {
                return Err("sslmode=pin needs a copy of the server's certificate in sslrootcert".into());
            }
            ("no-verify", None) => Trust::Anyone,
            ("no-verify", Some(_)) => {
                return Err("sslmode=no-verify would ignore sslrootcert; use sslmode=pin".into());
            }
            _ => {
                return Err(
                    "sslmode must be verify-full, pin, no-verify or disable; TLS is never tried and given up"
                        .into(),
                );
            }
        };
        config.ssl_mode(if matches!(trust, Trust::NoTls) { SslMode::Disable } else { SslMode::Require });
        if let (None, Some(password)) = (config.get_password(), password) {
            config.password(password);
        }
        Ok(Self { config, trust })
    }

    /// The password, so that it can be kept out of text.
    pub fn password(&self) -> Option<String> {
        self.config.get_password().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    pub(super) fn tls(&self) -> Result<MakeRustlsConnect, String> {
        self.trust.connector()
    }
}

fn is_local(host: &Host) -> bool {
    match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        }
        Host::Unix(_) => true,
    }
}

impl fmt::Display for PostgresAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { config, .. } = self;
        let servers = config.get_hosts().iter().enumerate().map(|(index, host)| {
            let port = config.get_ports().get(index).or(config.get_ports().first()).unwrap_or(&5432);
            match host {
                Host::Tcp(name) => format!("{name}:{port}"),
                Host::Unix(folder) => format!("[{}]:{port}", folder.display()),
            }
        });
        let user = config.get_user().map(|user| format!("{user}@")).unwrap_or_default();
        let servers = servers.collect::<Vec<_>>().join(",");
        let name = config.get_dbname().unwrap_or_default();
        write!(f, "postgres://{user}{servers}/{name}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<PostgresAddress, String> {
        PostgresAddress::parse(url, None)
    }

    #[test]
    fn only_this_machine_is_reached_without_tls_by_default() {
        for (url, mode) in [
            ("postgres://localhost/db", SslMode::Disable),
            ("postgres://[::1]/db", SslMode::Disable),
            ("postgres:///db?host=/run/postgresql", SslMode::Disable),
            ("postgres://localhost/db?sslrootcert=ca.pem", SslMode::Require),
            ("postgres://localhost,db.example/db", SslMode::Require),
            ("postgres://db.example/db", SslMode::Require),
            ("postgres://localhost/db?sslmode=no-verify", SslMode::Require),
            ("postgres://db.example/db?sslmode=disable", SslMode::Disable),
        ] {
            assert_eq!(parse(url).unwrap().config.get_ssl_mode(), mode, "{url}");
        }
    }

    #[test]
    fn no_password_is_shown() {
        for url in
            ["postgres://me:hunter%402@db.example/db", "postgres://me@db.example/db?password=hunter%402"]
        {
            let address = parse(url).unwrap();
            assert_eq!(address.password().unwrap(), "hunter@2");
            assert_eq!(address.to_string(), "postgres://me@db.example:5432/db");
        }
        for url in [
            "postgres://me:a@hunter@db.example/db",
            "postgres://db.example/db?password=a@hunter",
            "postgres://me:hunter/db",
            "postgres://me:hunter@db.example/db?sslmode=prefer",
            "mysql://me:hunter@db.example/db",
        ] {
            assert!(!parse(url).err().unwrap().contains("hunter"), "{url}");
        }
    }
}
