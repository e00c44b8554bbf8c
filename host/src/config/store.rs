//! The settings of a store that several machines share.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use turnhost_checkpoints::{PublicKey, Store};
use turnhost_contracts::Error;

use self::postgres::Address;
use super::{
    parse_duration,
    values::{Key, Values},
};
use crate::secret::{Secret, Variables};

/// With the scheduler's poll, a dead host's runs go on elsewhere within 11 seconds.
const LEASE_DEFAULT: Duration = Duration::from_secs(10);
const LEASES: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(3600);

/// A PostgreSQL database.
pub(crate) struct SharedStore {
    pub(crate) address: Address,
    pub(super) lease: Duration,
}

impl SharedStore {
    pub(super) fn load(values: &Values, variables: &Variables) -> Result<Option<Self>, Error> {
        let lease = values.parse(Key::Lease, "a time from 2s to 1h", |text| {
            parse_duration(text).filter(|lease| LEASES.contains(lease))
        })?;
        let Some(url) = values.get(Key::Store) else { return Ok(None) };
        let address =
            Address::parse(&url.text, variables.get("PGPASSWORD")).map_err(|problem| url.error(problem))?;
        Ok(Some(Self { address, lease: lease.unwrap_or(LEASE_DEFAULT) }))
    }

    /// The password, also as a URL spells it.
    pub(super) fn secrets(&self, values: &Values) -> Vec<Secret> {
        let (plain, url) = (self.address.password(), values.text(Key::Store).unwrap_or_default());
        let is_it = |part: &&str| {
            Some(&*percent_encoding::percent_decode_str(part).decode_utf8_lossy()) == plain.as_deref()
        };
        let spelled = url.split([':', '@', '=', '&']).find(is_it);
        plain.as_deref().into_iter().chain(spelled).map(Secret::new).collect()
    }

    pub(crate) async fn open(&self, profile: &str, key: &PublicKey) -> Result<Arc<dyn Store>, Error> {
        postgres::open(&self.address, profile, key, self.lease).await
    }
}

#[cfg(feature = "postgres")]
mod postgres {
    pub(crate) use turnhost_checkpoints::PostgresAddress as Address;
    use turnhost_checkpoints::PostgresStore;

    use super::{Arc, Duration, Error, PublicKey, Store};

    pub(super) async fn open(
        address: &Address,
        profile: &str,
        key: &PublicKey,
        lease: Duration,
    ) -> Result<Arc<dyn Store>, Error> {
        Ok(Arc::new(PostgresStore::open(address, profile, key, lease).await?))
    }
}

/// No address can be made, so nothing else here is ever reached.
#[cfg(not(feature = "postgres"))]
mod postgres {
    use std::fmt;

    use super::{Arc, Duration, Error, PublicKey, Store};

    pub(crate) enum Address {}

    impl Address {
        pub(super) fn parse(_: &str, _: Option<&str>) -> Result<Self, &'static str> {
            Err("this program was built without turnhost's feature `postgres`; unset this to use SQLite")
        }

        pub(super) fn password(&self) -> Option<String> {
            match *self {}
        }
    }

    impl fmt::Display for Address {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            match *self {}
        }
    }

    pub(super) async fn open(
        address: &Address,
        _: &str,
        _: &PublicKey,
        _: Duration,
    ) -> Result<Arc<dyn Store>, Error> {
        match *address {}
    }
}
